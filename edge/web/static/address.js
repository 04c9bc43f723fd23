// What a reload keeps, and where Back leads: the reader's place is in the address, and the rest in the tab's storage.
import { acts } from "./acts.js";
import { attempt } from "./html.js";
import { SCREENS, bounds, browse, choose, follow, openScreen, place } from "./place.js";
import { FILTERS, ORDERS, app, exists, relist } from "./station.js";

const shelf = () => `hanet reading ${app.state.study}`;

export function restore() {
  const { seen, ...history } = attempt(() => JSON.parse(sessionStorage.getItem(shelf()))) ?? {};
  Object.assign(acts, history);
  app.seen = new Set(seen);
  readAddress();
}

export const remember = () => attempt(() => sessionStorage.setItem(shelf(), JSON.stringify({ ...acts, seen: [...app.seen] })));

export function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1)), number = (name) => (/^\d+$/.test(given.get(name)) ? Number(given.get(name)) : null);
  const choice = (name, known, usual) => (Object.hasOwn(known, given.get(name)) ? given.get(name) : usual);
  Object.assign(app, { order: choice("order", ORDERS, app.state.live ? "time" : "score"), mark: choice("mark", FILTERS, "all"), label: given.get("class") ?? "" });
  const named = number("finding") ?? given.get("finding"), frame = number("frame") < app.state.frames ? number("frame") : null;
  relist(named);
  const wanted = exists(named) ? named : app.state.live || frame !== null ? undefined : app.listed[0];
  place.among = given.get("among") === "top" ? "top" : "list";
  if (wanted === undefined) follow();
  else choose(wanted);
  if (frame !== null && place.chosen && bounds()[0] <= frame && frame <= bounds()[1]) place.frame = frame;
  else if (frame !== null) browse(frame);
  openScreen(choice("screen", SCREENS, "frame"));
}

// Each screen is a step in the browser's history. The token is in a cookie by now, and need not stay in sight.
export function writeAddress() {
  const { screen, among, chosen, selected, frame, playing } = place;
  const parts = { order: app.order, mark: app.mark, class: app.label || null, screen, among: among === "top" ? among : null, finding: chosen ? selected : null, frame };
  const hash = `#${new URLSearchParams(Object.entries(parts).filter(([, value]) => value !== null))}`;
  const write = history.state && history.state.screen !== screen ? "pushState" : "replaceState";
  if (!playing && (location.hash !== hash || location.search || !history.state)) attempt(() => history[write]({ screen }, "", location.pathname + hash));
}

// Back changes the screen, and keeps the reader's place in it. An address that was typed is followed.
export const travel = ({ state }) => (state ? openScreen(state.screen) : readAddress());
