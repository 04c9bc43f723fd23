// What a page tells of beyond itself: the device's warnings and, in a ward, the other beds.
import { html } from "./html.js";
import { announce, soundLabel, switchSound } from "./sound.js";

export const Warnings = ({ warnings }) => warnings.length > 0 && html`<div id="warnings" class="bad" role="alert">${warnings.map((words) => html`<p>⚠ ${words}</p>`)}</div>`;

// Where a study's page shows its newest unreviewed finding.
export const toReview = ({ study, newest_unreviewed: newest }) => `${study}/${newest ? `#finding=${newest.id}` : ""}`;

export function announceNewFindings(before, beds, own = null) {
  const earlier = (bed) => before.find((each) => each.study === bed.study)?.finding_count ?? 0;
  if (before && beds?.some((bed) => bed.study !== own && bed.finding_count > earlier(bed))) announce();
}

// `studies` is the worklist's address, and `own` the study that the page shows.
export function SiteLinks({ site: { worklist, beds }, studies, own }) {
  const others = beds?.filter((bed) => !own || bed.study !== own.study) ?? [];
  return worklist && html`<div id="site" class="controls">
    ${beds && html`<button onClick=${() => location.assign(`${studies}../`)}>Ward</button>`}
    ${own ? html`<a href=${studies}>Worklist</a><a href="report.html">Report</a><a href="report.pdf">PDF</a>` : beds && html`<button onClick=${switchSound}>${soundLabel()}</button>`}
    <span id="elsewhere" class="controls" role="alert">
      ${others.map((bed) => bed.to_review > 0 && html`<a class="flag" href=${studies + toReview(bed)}>▲ FLAG in ${bed.name}${bed.name === own?.bed ? ", in a later study" : ""}: ${bed.to_review} to review</a>`)}
      ${others.map((bed) => bed.problem && html`<a class="bad" href="${studies}../">⚠ CHECK ${bed.name}</a>`)}
      ${others.map((bed) => bed.running && bed.name === own?.bed && html`<a href="${studies}${bed.study}/">${bed.name} is now monitored in another study</a>`)}
    </span>
  </div>`;
}
