// What has been asked and answered: a chat's turns, or the last result of another view.

import { curl } from "./api.js";
import { preview } from "./attachments.js";
import { element, find } from "./dom.js";
import { Reply } from "./reply.js";

/** @import { Body } from "./api.js" */
/** @import { Attachment } from "./attachments.js" */
/** @import { SavedReply } from "./reply.js" */
/** @import { View } from "./views.js" */
/**
 * @typedef {object} Question With the turns before it, this is all that a request is made from.
 * @property {string} text
 * @property {Attachment[]} files
 * @property {string} system
 * @property {Record<string, string | number>} settings
 * @property {number} dropped How many of the oldest turns are not sent.
 * @property {boolean} hasKey
 */
/** @typedef {{ question: Question, reply: Reply, body: () => Body, parts: HTMLElement[] }} Turn */
/** @typedef {{ question: Question, reply: SavedReply }} SavedTurn */

export class Turns {
  /** @type {Turn[]} */
  #ended = [];
  /** @type {Turn | null} */
  #open = null;
  #divider = element("p", { class: "divider muted", role: "note" }, "The model no longer sees the turns above.");
  #view;
  #named;
  #isChat;
  #pane;

  /** @param {View} view @param {{ model?: string }} named */
  constructor(view, named) {
    this.#view = view;
    this.#named = named;
    this.#isChat = view.mode === "chat";
    this.#pane = find(this.#isChat ? "turns" : "result", HTMLElement);
  }

  /** How many turns of a chat come before the next one. */
  get count() {
    return this.#isChat ? this.#ended.length : 0;
  }

  get dropped() {
    return this.#ended.at(-1)?.question.dropped ?? 0;
  }

  /** A chat's message that has been sent and has no reply yet. */
  get unanswered() {
    return this.#isChat && this.#open?.reply.isEmpty ? this.#open.question : null;
  }

  /** Shows a question, with room for its reply. @param {Question} question @returns {Turn} */
  begin(question) {
    const view = this.#view;
    const earlier = this.#ended.slice(question.dropped);
    const body = () => ({ ...this.#named, ...view.body(question, earlier), ...question.settings });
    const reply = new Reply(view.render, () => curl(view.route, body(), question.hasKey));
    if (view.mode === "completion") reply.answer.element.prepend(element("span", { class: "prompt" }, question.text));
    const asked = this.#isChat ? [bubble(question)] : [];
    this.#open = { question, reply, body, parts: [...asked, reply.element] };
    if (this.#isChat) this.#pane.append(...this.#open.parts);
    else this.#showResult(this.#open, "Result");
    return this.#open;
  }

  /** Keeps the turn that was begun, unless nothing came of it. @param {boolean} failed */
  end(failed) {
    const turn = this.#open;
    this.#open = null;
    if (!turn) return;
    const previous = this.#isChat ? undefined : this.#ended.at(-1);
    if (previous && (failed || turn.reply.isEmpty)) this.#showResult(previous, "Previous result");
    else if (turn.reply.isEmpty) for (const part of turn.parts) part.remove();
    else this.#keep(turn);
  }

  clear() {
    this.#ended = [];
    this.#open = null;
    this.#pane.replaceChildren();
    find("result-label", HTMLElement).textContent = "Result";
  }

  /** @returns {SavedTurn[]} */
  save() {
    const all = this.#open && !this.#open.reply.isEmpty ? [...this.#ended, this.#open] : this.#ended;
    return all.slice(this.#isChat ? 0 : -1).map(({ question, reply }) => ({ question, reply: reply.save() }));
  }

  /** @param {SavedTurn[]} saved */
  restore(saved) {
    for (const { question, reply } of saved) {
      this.begin({ ...question, files: question.files ?? [] }).reply.restore(reply);
      this.end(false);
    }
  }

  /** @param {Turn} turn */
  #keep(turn) {
    const newlyDropped = this.#ended.slice(this.dropped, turn.question.dropped).flatMap(({ parts }) => parts);
    for (const part of newlyDropped) part.classList.add("dropped");
    newlyDropped.at(-1)?.after(this.#divider);
    this.#ended = this.#isChat ? [...this.#ended, turn] : [turn];
  }

  /** @param {Turn} turn @param {string} label */
  #showResult({ parts }, label) {
    this.#pane.replaceChildren(...parts);
    find("result-label", HTMLElement).textContent = label;
  }
}

/** @param {Question} question */
function bubble({ files, text }) {
  return element("p", { class: "question", dir: "auto" }, ...files.map(preview), text);
}
