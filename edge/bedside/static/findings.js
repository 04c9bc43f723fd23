// The list of findings, and the grid of the highest-scoring ones. Neither changes under the reader's hand.
import { Thumbnail } from "./frames.js";
import { clockTime, counted, html, post } from "./html.js";
import { ADDED, FILTERS, ORDERS, app, everyFinding, finding, matches, nameOf, redraw, select, setView } from "./station.js";
import { goTo } from "./timeline.js";

const ROW_PX = 68, TOP = 100;
const ORDER_NAMES = { score: "by score", time: "by time", newest: "newest first" };
let scrolled = 0, revealed = null, grid = { listed: null, groups: null };

export const standing = (each) =>
  each.state === "removed" ? "removed" : each.mark?.toUpperCase() ?? (each.mark_lapsed ? "GREW SINCE IT WAS MARKED" : "to review");

export const facts = (each) =>
  `${each.label}, ${clockTime(each.first_time_s)}${each.added ? "" : `, peak ${each.peak_score.toFixed(2)}, ${counted(each.flags, "flag")}`}`;

function open(id) {
  select(id);
  app.screen = "frame";
}

// Called after each drawing. The list scrolls only when the reader has chosen another finding or order.
export function revealSelection() {
  const box = document.getElementById("scroller"), wanted = `${app.selected} ${app.order} ${app.mark} ${app.label}`;
  if (revealed === wanted || !box?.clientHeight) return;
  revealed = wanted;
  const top = ROW_PX * app.listed.indexOf(app.selected);
  if (top >= 0) box.scrollTop = Math.min(Math.max(box.scrollTop, top + ROW_PX - box.clientHeight), top);
  if (scrolled !== (scrolled = box.scrollTop)) redraw();
}

function Choice({ label, field, options }) {
  return html`<select aria-label=${label} value=${app[field]} onChange=${({ target }) => setView({ [field]: target.value })}>
    ${options.map(([value, text]) => html`<option key=${value} value=${value}>${text}</option>`)}
  </select>`;
}

export function List() {
  const first = Math.max(Math.floor(scrolled / ROW_PX) - 2, 0), shown = app.listed.slice(first, first + Math.ceil(innerHeight / ROW_PX) + 4);
  const labels = [...new Set([...(app.state.start?.classes ?? []), ...[...app.findings.values()].map((each) => each.label), app.label])].filter(Boolean);
  const go = (event) => {
    event.preventDefault();
    const { place } = event.target.elements;
    if (goTo(place.value)) place.value = "";
    place.blur();
    redraw();
  };
  return html`<section id="side" aria-label="Findings">
    <div class="controls">
      <${Choice} label="Order of the findings" field="order" options=${Object.keys(ORDERS).map((order) => [order, ORDER_NAMES[order]])} />
      <${Choice} label="Filter by mark" field="mark" options=${Object.keys(FILTERS).map((mark) => [mark, mark === "all" ? "any mark" : mark])} />
      <${Choice} label="Filter by class" field="label" options=${[["", "any class"], ...labels.map((label) => [label, label])]} />
    </div>
    <form class="controls" onSubmit=${go}>
      <h2 id="findings-heading">Findings: ${app.listed.length}</h2>
      <input name="place" aria-label="Go to a finding or a time" placeholder="Go to 12, or 1:05:00" autocomplete="off" />
    </form>
    <div id="scroller" onScroll=${({ target }) => ((scrolled = target.scrollTop), redraw())}>
      <ol id="findings" aria-labelledby="findings-heading" style=${{ height: `${ROW_PX * app.listed.length}px` }}>
        ${shown.map(finding).map((each, place) => html`
          <li key=${each.id} class=${each.mark ? `marked ${each.mark}` : ""} style=${{ top: `${ROW_PX * (first + place)}px` }}>
            <button aria-current=${each.id === app.selected} onClick=${() => open(each.id)}>
              <${Thumbnail} index=${each.peak_index} alt="Key frame of finding ${each.id % ADDED}" />
              <span><h3>${nameOf(each.id)}: ${standing(each)}</h3>${facts(each)}<i>${each.note}</i></span>
            </button>
          </li>`)}
      </ol>
    </div>
  </section>`;
}

// It is laid out once each time that it is opened, or the filter changes.
async function group(listed) {
  const top = everyFinding().filter(matches).sort(ORDERS.score).slice(0, TOP), frames = [...new Set(top.map((each) => each.peak_index))];
  const own = (grid = { listed, groups: null });
  const groups = await post("groups", { frames }).then((answer) => answer.json()).catch(() => frames.map((frame) => [frame]));
  own.groups = groups.map((members) => members.flatMap((frame) => top.filter((each) => each.peak_index === frame).map((each) => each.id)));
  redraw();
}

// The server keeps what it works out of each picture, so the grid then opens at once.
export const prepareGrid = () => grid.listed || group(null);

export function forgetGrid() {
  grid = { listed: null, groups: null };
}

export function Grid() {
  if (grid.listed !== app.listed) group(app.listed);
  return html`<section id="grid" aria-label="The highest-scoring findings">
    ${grid.groups?.length === 0 && html`<p>No finding fits the filter.</p>`}
    ${grid.groups?.flatMap((ids) => ids.map(finding).map((each, place) => html`
      <button key=${each.id} class="${each.mark ?? ""} ${ids.length > 1 ? "alike" : ""}" aria-label="${nameOf(each.id)}: ${standing(each)}" onClick=${() => open(each.id)}>
        <${Thumbnail} index=${each.peak_index} />
        <span>${each.added ? "added" : each.id}, ${each.peak_score.toFixed(2)} ${{ confirmed: "✓", dismissed: "✗" }[each.mark] ?? ""}</span>
        ${ids.length > 1 && html`<b>${place ? `like ${ids[0] % ADDED}` : `${ids.length} alike`}</b>`}
      </button>`))}
  </section>`;
}
