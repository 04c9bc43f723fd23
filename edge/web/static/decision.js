// The one place where a finding is marked. It never moves, and a second click means what the first did.
import { acts, addFinding, change, decide, redo, setLandmark, undo } from "./acts.js";
import { facts, standing } from "./findings.js";
import { frameAt } from "./frames.js";
import { counted, html } from "./html.js";
import { leave, move, pause, place, sequence } from "./place.js";
import { LANDMARKS, app, finding, landmark, nameOf, redraw, transit, unseen } from "./station.js";

const once = (action) => (event) => event.detail > 1 || action();

// What a field needs to write a note or the conclusion. Nothing that arrives changes it while it has the focus.
export const writing = (kind, subject, text) => ({
  value: app.draft ?? text,
  onFocus: () => ((app.draft = text), place.playing && place.selected !== null && pause()),
  onBlur: () => (app.draft = null),
  onInput({ target }) {
    app.draft = target.value;
    change(kind, subject, target.value.toWellFormed?.() ?? target.value);
    redraw();
  },
});

// With no finding it still takes the focus, so that what is typed goes nowhere else.
function Note({ each }) {
  const field = each ? writing("note", each.id, each.note) : { value: "", readOnly: true };
  return html`<input class="note" aria-label="Note" placeholder=${each ? `Note: ${nameOf(each.id).toLowerCase()}` : "Select a finding to write a note"} maxlength="500" autocomplete="off" ...${field}
    onKeyDown=${(event) => event.key === "Enter" && !event.isComposing && event.target.blur()} />`;
}

function FrameMenu({ row }) {
  const classes = app.state.start?.classes.length ? app.state.start.classes : ["ulcer"];
  return html`<div id="menu" role="group" aria-label="Frame ${row.index}">
    ${classes.map((name) => html`<button disabled=${!row.picture} onClick=${once(() => addFinding(row, name))}>Add a finding: ${name}</button>`)}
    ${LANDMARKS.map((name) => html`<p class="controls">
      <button onClick=${once(() => setLandmark(name, row))}>First ${name} frame</button>
      ${landmark(name) && html`<button aria-label="Clear the ${name} landmark" onClick=${once(() => setLandmark(name, null))}>Clear</button>`}
    </p>`)}
    <p>${transit()}</p>
  </div>`;
}

export function Decision() {
  const each = finding(place.selected), left = each ? unseen(each) : 0, row = place.frame === null ? null : frameAt(place.frame);
  const rank = each && place.among === "top" ? sequence().indexOf(each.id) + 1 : 0, unready = !each || (place.shownAt === null && place.drawn === null);
  const button = (decision, text) => html`<button disabled=${unready} aria-pressed=${decision ? each?.mark === decision : null} onClick=${once(() => decide(decision))}>${text}</button>`;
  return html`<section id="decision" aria-label="Mark">
    <div id="heading" class="controls">
      <h2 id="selected">${each ? html`${nameOf(each.id)}: ${standing(each)} <small>${left > 0 && html`<mark>${left} flagged not seen</mark> `}${rank > 0 && `top ${rank}, `}${facts(each)}</small>` : "No finding is selected"}</h2>
      ${place.chosen && html`<button aria-label="Leave the finding" title="Leave the finding (Escape)" onClick=${leave}>✕</button>`}
    </div>
    <p id="marks" class="controls">
      <button aria-label="Previous finding" title="Previous finding (K)" onClick=${() => move(-1)}>↑</button>
      ${button("confirmed", "Confirm")}${button("dismissed", each?.origin === "reader" ? "Remove" : "Dismiss")}${button(null, "Clear")}
      <button disabled=${!acts.done.length} onClick=${once(undo)}>Undo</button>
      <button aria-label="Next finding" title="Next finding (J)" onClick=${() => move(1)}>↓</button>
    </p>
    <div id="writing" class="controls">
      <${Note} key=${place.selected} each=${each} />
      <button aria-expanded=${place.menu} disabled=${!row} onClick=${() => (place.playing && pause(), (place.menu = !place.menu))}>This frame…</button>
      ${place.menu && row && html`<${FrameMenu} row=${row} />`}
    </div>
  </section>`;
}

// What the last act did, and what is not stored.
export function Messages() {
  const { waiting, refused, cause } = app.outbox, [first] = refused, { said } = place;
  const about = first && (["decision", "note"].includes(first.kind) ? nameOf(first.subject) : `The ${first.kind} (${first.subject})`);
  const problem = first ? `${counted(refused.length, "change")} NOT saved. ${about}: ${first.reason}` : cause && waiting.length > 0 && `${counted(waiting.length, "change")} NOT saved yet, since ${cause}. Still trying.`;
  return html`<section id="messages" role="alert">
    ${problem && html`<p id="problem" class="bad controls"><span>${problem}</span>${first && html`<button onClick=${once(() => refused.shift())}>OK</button>`}</p>`}
    ${said && html`<p id="said" class="controls ${["bad", "typed"].includes(said.look) ? "bad" : ""}">
      <span>${said.text}</span>
      ${said.look === "undone" && acts.undone.length > 0 && html`<button title="Redo (Shift and U)" onClick=${once(redo)}>Redo</button>`}
      <button onClick=${once(() => (place.said = null))}>OK</button>
    </p>`}
  </section>`;
}
