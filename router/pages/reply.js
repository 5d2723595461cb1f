// One reply as it streams in: its reasoning, its answer, and how fast they came.

import { curl } from "./api.js";
import { copyButton, element } from "./dom.js";
import { addToken, tokenList } from "./tokens.js";

/** @import { Call, Delta, Token } from "./api.js" */
/** @typedef {(text: string) => (Node | string)[]} Render */

/** Tokens this close to the first, in milliseconds, may have come with it: a beam search gives many at once. */
const BURST = 30;

/** Some output, both as text and as tokens. The style sheet shows one of them. */
class Passage {
  text = "";
  rendered = element("div", { class: "text", dir: "auto" });
  tokens = tokenList();
  element = element("div", {}, this.rendered, this.tokens);
}

export class Reply {
  answer = new Passage();
  #reasoning = new Passage();
  #fold = element("details", { hidden: "" }, element("summary", {}, "Reasoning"), this.#reasoning.element);
  #cut = element("p", { class: "cut", role: "note", hidden: "" });
  #figures = element("span", {}, "Waiting for the first token");
  /** Tokens that have brought no text yet, so that their passage is unknown. @type {Token[]} */
  #unplaced = [];
  #count = 0;
  #times = { sent: performance.now(), first: 0, last: 0 };
  /** The end of the first burst, from which the rate is counted. */
  #burst = { count: 0, time: 0 };
  #ending = "";
  #render;

  /** @param {Call} call @param {Render} render */
  constructor(call, render) {
    this.#render = render;
    const copy = [copyButton("Copy", () => this.answer.text), copyButton("Copy as curl", () => curl(call))];
    const footer = element("footer", { class: "muted" }, this.#figures, element("div", {}, ...copy));
    const attributes = { class: "reply", "aria-label": "Reply", "aria-busy": "true" };
    this.element = element("article", attributes, this.#cut, this.#fold, this.answer.element, footer);
  }

  get isEmpty() {
    return this.#count === 0 && !this.answer.text && !this.#reasoning.text;
  }

  /** What a screen reader says of it. */
  get spoken() {
    return [this.#cut.textContent, this.answer.text, this.#ending].filter(Boolean).join("\n");
  }

  /** @param {Delta} delta */
  add({ text, reasoning, tokens, finish, cut }) {
    if (cut) {
      const [texts, them] = cut === 1 ? ["A text was", "it"] : [`${cut} texts were`, "each"];
      this.#cut.textContent = `${texts} too long and had to be cut. The model read only a part of ${them}.`;
      this.#cut.hidden = false;
    }
    this.answer.text += text;
    this.#reasoning.text += reasoning;
    this.#unplaced.push(...tokens);
    if (text || reasoning) this.#place(text ? this.answer : this.#reasoning);
    if (finish === "length") this.#ending = "cut short: reached the length limit";
    if (tokens.length === 0) return;
    this.#count += tokens.length;
    this.#times.last = performance.now();
    this.#times.first ||= this.#times.last;
    if (this.#times.last - this.#times.first < BURST) this.#burst = { count: this.#count, time: this.#times.last };
  }

  /** @param {string} [interruption] Why it is not complete. */
  end(interruption) {
    this.#ending = interruption ?? this.#ending;
    // What is left is no part of the text, such as an end token.
    for (const span of this.#place(this.answer)) span.className = "silent";
    this.element.ariaBusy = "false";
    if (this.#count === 0) this.#figures.textContent = `${Math.round(performance.now() - this.#times.sent)} ms`;
  }

  draw() {
    for (const { rendered, text } of [this.#reasoning, this.answer]) rendered.replaceChildren(...this.#render(text));
    this.#fold.hidden = !this.#reasoning.text;
    if (this.#count === 0) return;
    const { sent, first, last } = this.#times;
    const start = this.#count > this.#burst.count ? this.#burst : { count: 0, time: sent };
    const rate = (1000 * (this.#count - start.count)) / (last - start.time);
    const figures = [
      `${Math.round(first - sent)} ms to first token`,
      `${rate.toFixed(1)} tokens/s`,
      `${this.#count} ${this.#count === 1 ? "token" : "tokens"}`,
      this.#ending,
    ];
    this.#figures.textContent = figures.filter(Boolean).join(" · ");
  }

  /** @param {Passage} passage */
  #place(passage) {
    return this.#unplaced.splice(0).map((token) => addToken(passage.tokens, token));
  }
}
