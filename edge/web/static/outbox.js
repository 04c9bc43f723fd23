// A reader's changes on their way to the server. Each is kept in the browser until it is stored, through outages and reloads.
import { attempt, post, randomKey } from "./html.js";

const RETRY_MS = 500, TYPING_MS = 500;
const kept = () => attempt(() => Object.keys(localStorage).filter((name) => name.startsWith("hanet /"))) ?? [];

export class Outbox {
  waiting = [];
  held = []; // Made by keys that may yet turn out to spell a word. They show, and are not sent.
  refused = []; // With the server's reason. They stay on the screen until the reader has seen them.
  cause = ""; // Why those that wait are not stored yet.
  subjects = new Set(); // Holds every subject for which `latest` has an answer.
  #stored = []; // Until the server's state shows them.
  #holding = false;
  #clock = 0;
  #timer = null;
  #sending = null;

  constructor(study, redraw) {
    Object.assign(this, { study, redraw, prefix: `hanet ${location.pathname} ${study} ` });
    const names = kept().filter((name) => name.includes(` ${study} `));
    this.waiting = names.map((name) => JSON.parse(localStorage[name])).sort((a, b) => a.made - b.made);
    this.stranded = kept().length - names.length;
    this.#listSubjects();
    this.#clock = this.waiting.at(-1)?.made ?? 0;
    this.#flush();
  }

  // The newest of this tab's changes to one thing that the server's state does not show yet.
  latest(kind, subject) {
    const same = (change) => change.kind === kind && change.subject === subject;
    return this.held.findLast(same) ?? this.waiting.findLast(same) ?? this.#stored.findLast(same);
  }

  add(fields) {
    this.#clock = Math.max(Date.now(), this.#clock + 1);
    const change = { ...fields, key: randomKey(), made: this.#clock };
    this.held.push(change);
    this.subjects.add(change.subject);
    if (!this.#holding) this.release();
    return change;
  }

  hold(action) {
    this.#holding = true;
    try {
      action();
    } finally {
      this.#holding = false;
    }
  }

  withdraw() {
    this.held = [];
  }

  release() {
    for (const change of this.held.splice(0)) {
      const last = this.waiting.at(-1), typed = ["note", "conclusion"].includes(change.kind) && !change.undoes;
      attempt(() => localStorage.setItem(this.prefix + change.key, JSON.stringify(change)));
      if (typed && last?.kind === change.kind && last.subject === change.subject && last !== this.#sending) this.#forget(last);
      this.waiting.push(change);
      this.#flushIn(typed ? TYPING_MS : 0);
    }
  }

  heard({ boot, version, clock }, afterOutage) {
    this.#clock = Math.max(this.#clock, clock);
    this.#stored = this.#stored.filter((change) => change.boot === boot && change.version > version);
    this.#listSubjects();
    if (afterOutage) this.#flushIn(0);
  }

  #listSubjects() {
    this.subjects = new Set([...this.held, ...this.waiting, ...this.#stored].map((change) => change.subject));
  }

  #forget(change) {
    this.waiting = this.waiting.filter((other) => other !== change);
    for (const name of kept()) if (name.endsWith(` ${change.key}`)) localStorage.removeItem(name);
  }

  #flushIn(ms) {
    clearTimeout(this.#timer);
    if (ms) this.#timer = setTimeout(() => this.#flush(), ms);
    else this.#flush();
  }

  async #flush() {
    while (!this.#sending && this.waiting.length) {
      const change = (this.#sending = this.waiting[0]);
      this.cause = await this.#send(change).catch(() => "the server does not answer");
      this.#sending = null;
      if (!this.cause) this.#forget(change);
      this.redraw();
      if (this.cause) return this.#flushIn(RETRY_MS);
    }
  }

  // Why it must be sent again, if it must.
  async #send(change) {
    const answer = await post("changes", { study: this.study, change });
    const body = await (answer.ok ? answer.json() : answer.text()); // First, since `heard` may replace the list meanwhile.
    if (answer.ok) this.#stored.push({ ...change, ...body });
    else if ([400, 422].includes(answer.status)) this.refused.push({ ...change, reason: body });
    else return body || answer.statusText;
    return "";
  }
}
