// Whose a study is, in words, and the question that is asked while nobody has said.
import { Component, html, post } from "./html.js";

export const patientOf = ({ title, confirmed }) => (confirmed ? title || "Untitled" : "Patient not confirmed");
export const named = (study) => `${patientOf(study)}${study.bed ? `, ${/^bed/i.test(study.bed) ? "" : "bed "}${study.bed}` : ""}`;

// `address` is that of the study's page. Give it the study as its key, so that no name passes to another.
export class PatientForm extends Component {
  async answer(body) {
    this.setState({ busy: true });
    const sent = post(`${this.props.address}patient`, body);
    const cause = await sent.then((answer) => (answer.ok ? "" : answer.text()), () => "the server does not answer");
    this.setState({ busy: false, cause });
  }

  render({ study: { earlier } }, { busy, cause }) {
    const name = (event) => (event.preventDefault(), this.answer({ title: event.target.elements.patient.value }));
    return html`<form class="patient" onSubmit=${name}>
      ${earlier && html`<button type="button" disabled=${busy} onClick=${() => this.answer({ same: true })}>Same patient as ${earlier}</button>`}
      <span class="controls">
        <input name="patient" aria-label="The patient's name or number" placeholder=${earlier ? "Or another patient" : "Name or number"} maxlength="200" autocomplete="off" required />
        <button disabled=${busy}>Set patient</button>
      </span>
      ${cause && html`<p class="bad" role="alert">NOT saved: ${cause}</p>`}
    </form>`;
  }
}
