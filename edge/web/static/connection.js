// Asks the server for news, for ever. The server sets the pace, because a hidden tab's timers run slowly.
import { pause } from "./html.js";

const DEAD_AFTER_MS = 3000;

export class Connection {
  heard = null;
  refusal = null; // The status, if the server answers and will not let this browser in.
  #asked = performance.now();
  #failures = 0;

  get dead() {
    return !this.heard || this.#failures > 1 || performance.now() - this.#asked > DEAD_AFTER_MS;
  }

  async follow(address, show, redraw) {
    for (;;) {
      let news = null;
      try {
        const answer = await fetch(address(), { signal: AbortSignal.timeout(2 * DEAD_AFTER_MS), priority: "high" });
        this.refusal = [401, 403, 404].includes(answer.status) ? answer.status : null;
        news = await answer.json();
      } catch {
        this.#failures += 1;
      }
      if (news) {
        show(news, this.dead);
        [this.heard, this.#failures, this.#asked] = [new Date(), 0, performance.now()];
      }
      redraw();
      if (!news) await pause(400);
    }
  }
}
