// The page for trying the model: its controls, and one request at a time.

import { answer, generate, KeyNeeded, transcribe } from "./api.js";
import * as attachments from "./attachments.js";
import { announce, clearError, find, showError } from "./dom.js";
import { explain, isTooLong } from "./errors.js";
import * as microphone from "./microphone.js";
import * as picker from "./picker.js";
import * as settings from "./settings.js";
import { load, store } from "./storage.js";
import { hideAlternatives } from "./tokens.js";
import { Turns } from "./turns.js";
import { viewFor } from "./views.js";

/** @import { Call } from "./api.js" */
/** @import { Model } from "./picker.js" */
/** @import { Reply } from "./reply.js" */
/** @import { Question } from "./turns.js" */
/** @import { View } from "./views.js" */
/** @typedef {Model & { view: View, turns: Turns }} Session */

const ALTERNATIVES = 5;
const [ask, access] = ["ask", "access"].map((id) => find(id, HTMLFormElement));
const [send, stop, drop] = ["send", "stop", "drop"].map((id) => find(id, HTMLButtonElement));
const [key, shade] = ["key", "shade"].map((id) => find(id, HTMLInputElement));
const input = find("input", HTMLTextAreaElement);
const transcript = find("transcript", HTMLElement);

/** @type {AbortController | null} */
let running = null;
/** The last request, until it has ended. */
let submitted = Promise.resolve();
/** It is one object for as long as the page is open, whose fields follow the picker. @type {Session | null} */
let current = null;

/**
 * Stop stands beside Send, and never in its place, so that the second click of a double click cannot hit the other.
 * @param {AbortController | null} controller
 */
function setRunning(controller) {
  running = controller;
  if (document.activeElement === stop) input.focus();
  send.ariaDisabled = String(running !== null);
  stop.hidden = running === null;
}

function dismissError() {
  clearError();
  drop.hidden = true;
}

/** The view follows a growing reply, unless the reader has scrolled away or is selecting. @param {Reply} reply */
function draw(reply) {
  const pane = transcript.hidden ? reply.answer.element : transcript;
  const selection = getSelection();
  const selects = selection?.isCollapsed === false && pane.contains(selection.anchorNode);
  const follows = !selects && pane.scrollHeight - pane.scrollTop - pane.clientHeight < 80;
  reply.draw();
  if (follows) pane.scrollTop = pane.scrollHeight;
}

/** A message that got no reply goes back to where it can be sent again. @param {Turns} turns */
function draft(turns) {
  const { text = "", files = [] } = turns.unanswered ?? {};
  return { text: [text, input.value].filter(Boolean).join("\n"), files: [...files, ...attachments.current()] };
}

/** @param {Session} session @param {Call} call @param {AbortSignal} signal */
function deltas({ info, view }, call, signal) {
  if (view.read) return answer(call, view.read, signal);
  if (view.mode === "speech") return transcribe(call, signal);
  return generate(call, Math.min(ALTERNATIVES, info.max_top_n_tokens), signal);
}

/** @param {{ text: string, files: Question["files"] }} message */
function compose({ text, files }) {
  input.value = text;
  attachments.set(files);
}

/** Makes one request, and returns its error, if any. @param {Session} session @param {Question} question */
async function run(session, question) {
  const { view, turns } = session;
  const { reply, body } = turns.begin(question);
  const call = { route: view.route, body: body(), key: key.value.trim() };
  if (view.mode === "chat") {
    compose({ text: "", files: [] });
    transcript.scrollTop = transcript.scrollHeight;
  }
  const controller = new AbortController();
  setRunning(controller);
  announce("Generating");
  let frame = 0;
  let failure = null;
  try {
    for await (const delta of deltas(session, call, controller.signal)) {
      reply.add(delta);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => draw(reply));
    }
    reply.end();
    announce(reply.spoken);
  } catch (error) {
    failure = controller.signal.aborted ? null : error;
    reply.end(failure ? "failed" : "stopped");
    announce(failure ? "" : "Stopped");
  }
  draw(reply);
  // Even the same value would move the caret of someone who is typing.
  if (turns.unanswered) compose(draft(turns));
  turns.end(failure !== null);
  setRunning(null);
  return failure;
}

/**
 * With `drops`, the older half of the turns is left out, and again until the rest fits. Half leaves room for several
 * more turns, which can then use the prefix cache.
 * @param {Session} session
 * @param {boolean} drops
 */
async function submit(session, drops) {
  const { info, view, turns } = session;
  dismissError();
  if (view.mode === "speech" && attachments.current().length === 0) return showError("Choose a file, or record one.");
  for (let dropped = turns.dropped; ; ) {
    if (drops) dropped += Math.ceil((turns.count - dropped) / 2);
    const system = settings.system.value.trim() ? settings.system.value : "";
    const message = { text: input.value, files: attachments.current() };
    const question = { ...message, system, settings: settings.chosen(), dropped, hasKey: !!key.value.trim() };
    const failure = await run(session, question);
    if (!failure) return;
    const hasHistory = dropped < turns.count;
    const isFull = hasHistory && isTooLong(failure, question);
    if (isFull && drops) continue;
    report(explain(failure, question, view, info, hasHistory));
    drop.hidden = !isFull;
    return;
  }
}

/** @param {Session} session */
function arrange({ info, name, view: { mode, words } }) {
  document.title = `${name} · Penstock`;
  document.body.dataset.mode = mode;
  for (const part of document.querySelectorAll("[data-modes]")) {
    part.toggleAttribute("hidden", !part.matches(`[data-modes~="${mode}"]`));
  }
  attachments.accept(mode === "speech" ? "audio" : mode === "chat" && info.images ? "image" : null);
  const context = `${info.max_total_tokens.toLocaleString("en")} tokens of context`;
  const texts = {
    model: name,
    name: name.split("/").findLast(Boolean) ?? "",
    facts: [info.model_dtype, info.model_device_type, context].join(" · "),
    "input-label": words.label,
    send: words.action,
    hint: words.hint,
  };
  for (const [id, text] of Object.entries(texts)) find(id, HTMLElement).textContent = text;
  find("input-label", HTMLElement).classList.toggle("unseen", mode === "chat");
  input.placeholder = words.placeholder;
}

/** @param {Session} session */
function save(session) {
  const { turns } = session;
  const { text, files } = draft(turns);
  store(session, {
    draft: text,
    images: files.filter(({ file }) => !file),
    settings: settings.save(),
    showsSettings: settings.isShown(),
    showsProbabilities: shade.checked,
    turns: turns.save(),
  });
}

/** @param {Session} session */
function restore(session) {
  const { view, turns } = session;
  const saved = load(session);
  compose({ text: saved?.draft ?? "", files: saved?.images?.filter(({ url }) => url) ?? [] });
  settings.restore(saved?.settings ?? {});
  settings.show(view.mode !== "encoding" && (saved?.showsSettings ?? matchMedia("(width >= 64rem)").matches));
  shade.checked = saved?.showsProbabilities ?? false;
  turns.restore(saved?.turns ?? []);
  transcript.scrollTop = transcript.scrollHeight;
}

/** @param {Model} model @returns {Session} */
function open(model) {
  const view = viewFor(model.info);
  const session = { ...model, view, turns: new Turns(view, model.named) };
  arrange(session);
  restore(session);
  return session;
}

/** Shows the picker's model. Each has its own chat, draft and settings, which wait while another is shown. */
async function openChosen() {
  const model = await picker.chosen(key.value.trim());
  if (!model) return;
  dismissError();
  if (!current) {
    current = open(model);
    return listen(current);
  }
  if (model.name === current.name && model.named.model === current.named.model) return;
  running?.abort();
  microphone.discard();
  await submitted;
  save(current);
  current.turns.clear();
  Object.assign(current, open(model));
}

/** A key may have the right to other models than the server lists without one. */
async function openListed() {
  await picker.list(key.value.trim());
  await openChosen();
  input.focus();
}

/** @param {unknown} error */
function report(error) {
  showError(error);
  if (current) picker.show(current.name);
  if (!(error instanceof KeyNeeded)) return;
  access.hidden = false;
  key.focus();
  key.select();
}

/** @param {Session} session */
function listen(session) {
  microphone.onRecording((recording) => {
    attachments.add([recording]);
    ask.requestSubmit();
  });
  ask.addEventListener("submit", async (event) => {
    event.preventDefault();
    await attachments.settled();
    if (running || !settings.validate()) return;
    submitted = submit(session, event.submitter === drop);
    await submitted;
    // A browser may discard a tab in the background without another event.
    if (document.hidden) save(session);
  });
  for (const button of [send, drop]) {
    button.addEventListener("click", (event) => {
      // A quick reply may have ended between the two clicks of a double click.
      if (running || event.detail > 1) event.preventDefault();
      input.focus();
    });
  }
  input.addEventListener("keydown", (event) => {
    // A phone's keyboard has no Shift+Enter, so there Enter starts a line.
    const enterSends = session.view.mode === "chat" && !matchMedia("(pointer: coarse)").matches;
    const sends = event.ctrlKey || event.metaKey || (enterSends && !event.shiftKey);
    if (event.key !== "Enter" || event.isComposing || !sends) return;
    event.preventDefault();
    if (!running) ask.requestSubmit();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    hideAlternatives();
    running?.abort();
  });
  stop.addEventListener("click", () => running?.abort());
  find("clear", HTMLButtonElement).addEventListener("click", () => {
    running?.abort();
    session.turns.clear();
    dismissError();
    input.focus();
  });
  document.addEventListener("visibilitychange", () => document.hidden && save(session));
  addEventListener("pagehide", () => {
    save(session);
    running?.abort();
  });
}

picker.onChange(() => openChosen().catch(report));
access.addEventListener("submit", async (event) => {
  event.preventDefault();
  access.hidden = true;
  const asked = current?.name;
  try {
    await openListed();
    // The request that wanted the key is sent again, but never to another model.
    if (asked && asked === current?.name) ask.requestSubmit();
  } catch (error) {
    report(error);
  }
});
await openListed().catch(report);
