// The list of findings, and the grid of the highest-scoring ones. Neither changes under the reader's hand.
import { Thumbnail } from "./frames.js";
import { clockTime, counted, html, post } from "./html.js";
import { openFinding, place, setView } from "./place.js";
import { FILTERS, ORDERS, app, everyFinding, exists, finding, listed, matches, nameOf, redraw } from "./station.js";
import { goTo } from "./timeline.js";

const ROW_PX = 68, TOP = 100;
const ORDER_NAMES = { score: "by score", time: "by time", newest: "newest first" };
let scrolled = 0, revealed = null, gridScrolled = 0, revealedTile = null, grouping = null;

export const standing = (each) => each.mark?.toUpperCase() ?? (each.mark_lapsed ? "GREW SINCE IT WAS MARKED" : "to review");
const number = (each) => (each.origin === "reader" ? "added" : each.id);

export const facts = (each) =>
  `${each.label}, ${clockTime(each.first_time_s)}${each.origin === "reader" ? "" : `, peak ${each.peak_score.toFixed(2)}, ${counted(each.flags, "flag")}`}`;

// Called after each drawing. The list scrolls only when the reader has chosen another finding or order, or follows a live run.
export function revealSelection() {
  const box = document.getElementById("scroller"), ids = listed();
  const id = place.selected ?? (app.state.live && place.frame === null ? ids.at(app.order === "newest" ? 0 : -1) : null);
  const wanted = `${id} ${app.order} ${app.mark} ${app.label}`;
  if (!box?.clientHeight) revealed = null;
  if (revealed === wanted || !box?.clientHeight) return;
  revealed = wanted;
  const top = ROW_PX * ids.indexOf(id);
  if (top >= 0) box.scrollTop = Math.min(Math.max(box.scrollTop, top + ROW_PX - box.clientHeight), top);
  if (scrolled !== (scrolled = box.scrollTop)) redraw();
}

function Choice({ label, field, options }) {
  return html`<select aria-label=${label} value=${app[field]} onChange=${({ target }) => setView({ [field]: target.value })}>
    ${options.map(([value, text]) => html`<option key=${value} value=${value}>${text}</option>`)}
  </select>`;
}

export function List() {
  const ids = listed(), first = Math.max(Math.floor(scrolled / ROW_PX) - 2, 0), shown = ids.slice(first, first + Math.ceil(innerHeight / ROW_PX) + 4);
  const labels = [...new Set([...(app.state.start?.classes ?? []), ...[...app.findings.values()].map((each) => each.label), app.label])].filter(Boolean);
  const go = (event) => {
    event.preventDefault();
    const { where } = event.target.elements;
    if (goTo(where.value)) where.value = "";
    where.blur();
    redraw();
  };
  return html`<section id="side" aria-label="Findings">
    <div class="controls">
      <${Choice} label="Order of the findings" field="order" options=${Object.keys(ORDERS).map((order) => [order, ORDER_NAMES[order]])} />
      <${Choice} label="Filter by mark" field="mark" options=${Object.keys(FILTERS).map((mark) => [mark, mark === "all" ? "any mark" : mark])} />
      <${Choice} label="Filter by class" field="label" options=${[["", "any class"], ...labels.map((label) => [label, label])]} />
    </div>
    <form class="controls" onSubmit=${go}>
      <h2 id="findings-heading">Findings: ${ids.length}</h2>
      <input name="where" aria-label="Go to a finding or a time" placeholder="Go to 12, or 1:05:00" autocomplete="off" />
    </form>
    <div id="scroller" onScroll=${({ target }) => ((scrolled = target.scrollTop), redraw())}>
      <ol id="findings" aria-labelledby="findings-heading" style=${{ height: `${ROW_PX * ids.length}px` }}>
        ${shown.map(finding).map((each, row) => html`
          <li key=${each.id} class=${each.mark ? `marked ${each.mark}` : ""} style=${{ top: `${ROW_PX * (first + row)}px` }}>
            <button aria-current=${each.id === place.selected} onClick=${() => openFinding(each.id)}>
              <${Thumbnail} index=${each.peak_index} alt="Key frame of ${nameOf(each.id).toLowerCase()}" />
              <span><h3>${nameOf(each.id)}: ${standing(each)}</h3>${facts(each)}<i>${each.note}</i></span>
            </button>
          </li>`)}
      </ol>
    </div>
  </section>`;
}

// The server keeps what it works out of each picture, so asking early makes the grid open at once.
export async function groupTop() {
  const top = everyFinding().filter(matches).sort(ORDERS.score).slice(0, TOP), frames = [...new Set(top.map((each) => each.peak_index))];
  const groups = await post("groups", { frames }).then((answer) => answer.json()).catch(() => frames.map((frame) => [frame]));
  return groups.map((members) => members.flatMap((frame) => top.filter((each) => each.peak_index === frame).map((each) => each.id)));
}

async function layOut() {
  const own = (grouping = app.listed), groups = await groupTop();
  if (grouping === own) [app.top, grouping] = [groups, null];
  redraw();
}

// Called after each drawing. The grid keeps its order and its place while the reader works through it.
export function keepGrid() {
  if (!app.top && grouping !== app.listed && (place.screen === "top" || place.among === "top")) layOut();
  const grid = app.top && document.getElementById("grid"), wanted = grid && `${place.anchor} ${place.among}`;
  if (grid && !revealedTile) grid.scrollTop = gridScrolled;
  if (grid && revealedTile !== wanted && place.among === "top") grid.querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest" });
  revealedTile = wanted;
}

export function Grid() {
  return html`<section id="grid" aria-label="The highest-scoring findings" onScroll=${({ target }) => app.top && (gridScrolled = target.scrollTop)}>
    ${app.top?.length === 0 && html`<p>No finding fits the filter.</p>`}
    ${app.top?.flatMap((ids) => ids.filter(exists).map(finding).map((each, member, alike) => html`
      <button key=${each.id} class="${each.mark ?? ""} ${alike.length > 1 ? "alike" : ""}" aria-label="${nameOf(each.id)}: ${standing(each)}"
          aria-current=${each.id === place.anchor} onClick=${() => openFinding(each.id, "top")}>
        <${Thumbnail} index=${each.peak_index} />
        <span>${number(each)}, ${app.state.start?.classes?.length > 1 && `${each.label} `}${each.peak_score.toFixed(2)} ${{ confirmed: "✓", dismissed: "✗" }[each.mark] ?? ""}</span>
        ${alike.length > 1 && html`<b>${member ? `like ${number(alike[0])}` : `${alike.length} alike`}</b>`}
      </button>`))}
  </section>`;
}
