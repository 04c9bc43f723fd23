// The list of findings, and their marks. Text from the study only ever goes into textContent.

export const byId = (id) => document.getElementById(id);

export function clockTime(seconds) {
  const whole = Math.floor(seconds), two = (number) => String(number).padStart(2, "0");
  return `${Math.floor(whole / 3600)}:${two(Math.floor(whole / 60) % 60)}:${two(whole % 60)}`;
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text; // A screen reader repeats whatever is rewritten.
}

export function setPicture(image, source) {
  image.hidden = !source;
  if (source && image.src !== source) image.src = source;
}

const PAGE = 20;
const ORDERS = {
  newest: (a, b) => b.id - a.id,
  time: (a, b) => a.id - b.id,
  score: (a, b) => b.peak_score - a.peak_score,
};

export class Findings {
  all = new Map();
  #cards = new Map();
  #shown = PAGE;
  #selected = null;

  // `onSelect` is given a finding and its pictures.
  constructor(study, onSelect) {
    this.study = study;
    this.onSelect = onSelect;
    byId("order").onchange = byId("unmarked").onchange = () => this.#render();
    byId("more").onclick = () => this.#showMore();
  }

  get unmarked() {
    return [...this.all.values()].filter((finding) => !finding.mark).length;
  }

  update(changed) {
    for (const finding of changed) this.all.set(finding.id, finding);
    if (changed.length) this.#render();
  }

  // From the selected finding to the next or the previous one.
  move(step) {
    const current = this.#cards.get(this.#selected);
    if (current && step > 0 && !current.nextElementSibling) this.#showMore();
    const next = current ? current[step > 0 ? "nextElementSibling" : "previousElementSibling"] : byId("findings").firstElementChild;
    (next ?? current)?.focus();
  }

  async decide(decision) {
    const card = this.#cards.get(this.#selected);
    if (!card) return;
    this.move(1);
    await this.#mark(card, decision);
  }

  #showMore() {
    this.#shown += PAGE;
    this.#render();
  }

  #render() {
    const listed = [...this.all.values()].filter((f) => !(byId("unmarked").checked && f.mark)).sort(ORDERS[byId("order").value]);
    const visible = listed.slice(0, this.#shown), ids = new Set(visible.map((finding) => finding.id)), list = byId("findings");
    for (const [id, card] of this.#cards) {
      if (!ids.has(id)) {
        card.remove();
        this.#cards.delete(id);
      }
    }
    // Cards stay in place where they can, so that the focus and a half-typed note survive.
    visible.forEach((finding, place) => {
      const card = this.#cards.get(finding.id) ?? this.#newCard(finding.id);
      if (list.children[place] !== card) list.insertBefore(card, list.children[place] ?? null);
      if (card.finding !== finding) this.#fill(card, finding);
    });
    byId("more").hidden = listed.length <= this.#shown;
    setText(byId("findings-heading"), `Findings: ${this.all.size}`);
  }

  #newCard(id) {
    const card = byId("finding").content.firstElementChild.cloneNode(true);
    card.addEventListener("focusin", () => this.#select(id));
    for (const button of card.querySelectorAll("button")) {
      const decision = button.dataset.decision;
      button.onclick = () => this.#mark(card, card.finding.mark === decision ? null : decision);
    }
    card.querySelector(".note").onchange = () => this.#mark(card);
    this.#cards.set(id, card);
    return card;
  }

  #select(id) {
    this.#cards.get(this.#selected)?.removeAttribute("aria-current");
    const card = this.#cards.get((this.#selected = id));
    card.setAttribute("aria-current", "true");
    this.onSelect(card.finding, card.pictures ?? {});
  }

  async #fill(card, finding) {
    const moved = !card.pictures || card.pictures.index !== finding.peak_index || card.finding.state !== finding.state;
    const standing = finding.mark?.toUpperCase() ?? (finding.mark_lapsed ? "GREW SINCE IT WAS MARKED" : "to review");
    card.finding = finding;
    card.decision = finding.mark;
    card.classList.toggle("marked", Boolean(finding.mark));
    setText(card.querySelector("h3"), `Finding ${finding.id}: ${standing}`);
    const span = `${clockTime(finding.first_time_s)} to ${clockTime(finding.last_time_s)}`;
    setText(card.querySelector(".facts"), `${finding.label}, ${span}, peak score ${finding.peak_score.toFixed(2)}, flagged frames: ${finding.flags}`);
    for (const button of card.querySelectorAll("button")) button.setAttribute("aria-pressed", button.dataset.decision === finding.mark);
    const note = card.querySelector(".note");
    if (document.activeElement !== note) note.value = finding.note;
    if (!moved) return;
    const pictures = await fetch(`findings/${finding.id}`).then((answer) => answer.json()).catch(() => null);
    if (!pictures || pictures.index < card.pictures?.index) return;
    card.pictures = pictures;
    if (pictures.key) Object.assign(card.querySelector(".key"), { src: pictures.key, alt: `Key frame of finding ${finding.id}` });
    setPicture(card.querySelector(".heat"), pictures.heat);
    if (this.#selected === finding.id) this.onSelect(card.finding, pictures);
  }

  // Marks are sent one after another, so that a note and the click that ends its typing are stored in that order.
  #sending = Promise.resolve();

  #mark(card, decision = card.decision) {
    card.decision = decision;
    const { id, peak_index } = card.finding;
    const note = card.querySelector(".note").value;
    const body = JSON.stringify({ study: this.study, finding: id, frame_index: card.pictures?.index ?? peak_index, decision, note });
    this.#sending = this.#sending.then(async () => {
      const request = { method: "POST", headers: { "Content-Type": "application/json" }, body, signal: AbortSignal.timeout(8000) };
      const cause = await fetch("marks", request).then((answer) => (answer.ok ? "" : answer.text()), () => "the server does not answer");
      if (cause) card.decision = card.finding.mark;
      byId("problem").hidden = !cause;
      setText(byId("problem"), cause && `The mark on finding ${id} was NOT saved: ${cause}`);
    });
    return this.#sending;
  }
}
