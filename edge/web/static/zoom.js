// Zooming, panning and swiping in the viewer. Offsets are shares of the frame's side.
import { clamp } from "./html.js";
import { place, step } from "./place.js";
import { redraw } from "./station.js";

const MOST = 8, SWIPE_PX = 40;
const pointers = new Map();

export function pan(x, y) {
  const room = (place.zoom.scale - 1) / 2;
  Object.assign(place.zoom, { x: clamp(place.zoom.x + x, -room, room), y: clamp(place.zoom.y + y, -room, room) });
}

// The point at x, y from the centre stays where it is.
export function zoom(factor, x = 0, y = 0) {
  const scale = clamp(place.zoom.scale * factor, 1, MOST), grown = scale / place.zoom.scale - 1;
  place.zoom.scale = scale;
  pan((place.zoom.x - x) * grown, (place.zoom.y - y) * grown);
}

function point({ currentTarget, clientX, clientY }) {
  const box = currentTarget.getBoundingClientRect(), side = Math.min(box.width, box.height);
  return [(clientX - box.x - box.width / 2) / side, (clientY - box.y - box.height / 2) / side];
}

export const gestures = {
  onWheel(event) {
    event.preventDefault();
    zoom(event.deltaY < 0 ? 1.25 : 0.8, ...point(event));
    redraw();
  },
  onDblClick(event) {
    zoom(place.zoom.scale > 1 ? 0 : 3, ...point(event));
    redraw();
  },
  onPointerDown(event) {
    if (event.target.closest("button")) return;
    event.currentTarget.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, { at: point(event), from: event.clientX });
  },
  onPointerMove(event) {
    const own = pointers.get(event.pointerId), other = [...pointers.values()].find((each) => each !== own), [x, y] = point(event);
    if (!own) return;
    if (other) {
      const apart = ([a, b]) => Math.hypot(a - other.at[0], b - other.at[1]) || 1e-3;
      zoom(apart([x, y]) / apart(own.at), ...other.at);
      own.from = other.from = NaN;
    } else pan(x - own.at[0], y - own.at[1]);
    own.at = [x, y];
    redraw();
  },
  onPointerUp(event) {
    const swipe = pointers.get(event.pointerId)?.from - event.clientX;
    pointers.delete(event.pointerId);
    if (place.zoom.scale === 1 && Math.abs(swipe) > SWIPE_PX) step(Math.sign(swipe));
    redraw();
  },
  onPointerCancel: (event) => pointers.delete(event.pointerId),
};
