// The one place where a finding is marked. It never moves, and a second click means what the first did.
import { facts, standing } from "./findings.js";
import { frameAt } from "./frames.js";
import { html } from "./html.js";
import { addFinding, app, change, decide, finding, landmark, move, nameOf, redraw, undo } from "./station.js";

export const LANDMARKS = ["gastric", "duodenal", "caecal"];

function unseen(each) {
  let count = 0;
  for (let index = each.first_index; index <= each.last_index; index++) count += Boolean(frameAt(index)?.flagged && frameAt(index).picture && !app.seen.has(index));
  return count;
}

function Note({ each }) {
  const type = ({ target }) => {
    app.draft = target.value;
    change("note", each.id, target.value.toWellFormed?.() ?? target.value);
    redraw();
  };
  const leave = (event) => ["Enter", "Escape"].includes(event.key) && !event.isComposing && event.target.blur();
  return html`<input class="note" aria-label="Note" placeholder="Note" maxlength="500" autocomplete="off" disabled=${!each} value=${app.draft ?? each?.note ?? ""}
    onFocus=${() => Object.assign(app, { draft: each.note, playing: false })} onBlur=${() => (app.draft = null)} onInput=${type} onKeyDown=${leave} />`;
}

function FrameActions() {
  const row = app.frame === null ? null : frameAt(app.frame), classes = app.state.start?.classes.length ? app.state.start.classes : ["ulcer"];
  const act = ({ target }) => {
    const [kind, name] = JSON.parse(target.value);
    target.value = "";
    if (kind === "add") addFinding(row, name);
    else change("landmark", name, kind === "set" ? row.index : null, { time_s: row.time_s });
  };
  const option = (kind, name, text) => html`<option key=${kind + name} value=${JSON.stringify([kind, name])}>${text}</option>`;
  return html`<select aria-label="This frame" disabled=${!row} onFocus=${() => (app.playing = false)} onChange=${act}
      onKeyDown=${(event) => (event.key.length === 1 || event.key.startsWith("Arrow")) && (event.preventDefault(), event.target.showPicker?.())}>
    <option value="">This frame…</option>
    ${row?.picture && classes.map((name) => option("add", name, `Add a finding: ${name}`))}
    ${LANDMARKS.map((name) => option("set", name, `First ${name} frame`))}
    ${LANDMARKS.filter(landmark).map((name) => option("clear", name, `Clear the ${name} landmark`))}
  </select>`;
}

export function Decision() {
  const each = finding(app.selected), left = each && !each.added ? unseen(each) : 0;
  const once = (action) => (event) => event.detail > 1 || action();
  const button = (decision, text) => html`<button disabled=${!each} aria-pressed=${decision ? each?.mark === decision : null} onClick=${once(() => decide(decision))}>${text}</button>`;
  return html`<section id="decision" aria-label="Mark">
    <h2 id="selected">${each ? html`${nameOf(each.id)}: ${standing(each)} ${left > 0 && html`<mark>${left} flagged not seen</mark>`} <small>${facts(each)}</small>` : "No finding is selected"}</h2>
    <p class="controls">
      <button aria-label="Previous finding" title="Previous finding (K)" onClick=${() => move(-1)}>↑</button>
      ${button("confirmed", "Confirm")}${button("dismissed", each?.added ? "Remove" : "Dismiss")}${button(null, "Clear")}
      <button disabled=${!app.undone.length} onClick=${once(undo)}>Undo</button>
      <button aria-label="Next finding" title="Next finding (J)" onClick=${() => move(1)}>↓</button>
    </p>
    <p class="controls"><${Note} key=${app.selected} each=${each} /><${FrameActions} /></p>
  </section>`;
}
