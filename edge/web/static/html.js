// Preact 11.3 draws the pages, from htm 3.1's templates. Their licences are beside them. Text is never read as markup.
import htm from "./htm.js";
import { h } from "./preact.js";

export { Component, render } from "./preact.js";
export const html = htm.bind(h);
export const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
export const randomKey = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

export function clockTime(seconds) {
  const whole = Math.floor(seconds), two = (number) => String(number).padStart(2, "0");
  return `${Math.floor(whole / 3600)}:${two(Math.floor(whole / 60) % 60)}:${two(whole % 60)}`;
}

export function post(address, body, patience_ms = 8000) {
  const headers = { "Content-Type": "application/json" };
  return fetch(address, { method: "POST", headers, body: JSON.stringify(body), signal: AbortSignal.timeout(patience_ms) });
}

// A browser may forbid storage, or run out of it. The page then works without.
export function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}
