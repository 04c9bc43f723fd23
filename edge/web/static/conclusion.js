// What the reader makes of the whole study. It opens the report.
import { writing } from "./decision.js";
import { clockTime, counted, html } from "./html.js";
import { browse, openScreen } from "./place.js";
import { LANDMARKS, conclusion, everyFinding, landmark, transit } from "./station.js";

export function Conclusion() {
  const findings = everyFinding(), count = (mark) => findings.filter((each) => each.mark === mark).length;
  const show = (name) => () => (browse(landmark(name).index), openScreen("frame"));
  return html`<section id="details">
    <h2><label for="conclusion">Conclusion</label></h2>
    <textarea id="conclusion" rows="8" maxlength="2000" ...${writing("conclusion", "study", conclusion())} />
    <p>${counted(findings.length, "finding")}: ${count("confirmed")} confirmed, ${count("dismissed")} dismissed, ${count(null)} not reviewed.</p>
    <h2>Landmarks</h2>
    <p>${transit()}</p>
    <p class="controls wrapping">${LANDMARKS.map((name) => html`
      <button disabled=${!landmark(name)} onClick=${show(name)}>First ${name} frame: ${landmark(name) ? clockTime(landmark(name).time_s) : "not set"}</button>`)}
    </p>
    <h2>Report</h2>
    <p class="controls"><a href="report.html">Open the report</a><a href="report.pdf">Save it as a PDF</a></p>
  </section>`;
}
