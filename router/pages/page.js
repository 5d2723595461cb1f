// The page for trying the model: its controls, and one request at a time.

import { answer, generate, KeyNeeded, request } from "./api.js";
import { announce, clearError, find, showError } from "./dom.js";
import { Reply } from "./reply.js";
import { hideAlternatives } from "./tokens.js";
import { clearChat, viewFor } from "./views.js";

/** @import { Info } from "./api.js" */
/** @import { View } from "./views.js" */

const ALTERNATIVES = 5;
const [ask, access, settings] = ["ask", "access", "settings"].map((id) => find(id, HTMLFormElement));
const [send, stop, toggle] = ["send", "stop", "show-settings"].map((id) => find(id, HTMLButtonElement));
const input = find("input", HTMLTextAreaElement);
const key = find("key", HTMLInputElement);
const transcript = find("transcript", HTMLElement);
const fields = [...settings.querySelectorAll("input")];

/** @type {AbortController | null} */
let running = null;

/** @param {boolean} shown */
function showSettings(shown) {
  settings.hidden = !shown;
  toggle.ariaExpanded = String(shown);
}

/** The settings that are filled in. Each field has the name that the API gives it. */
function chosenSettings() {
  const filled = fields.filter((field) => field.value !== "");
  return Object.fromEntries(filled.map((it) => [it.name, it.type === "number" ? it.valueAsNumber : it.value]));
}

/** @param {AbortController | null} controller */
function setRunning(controller) {
  running = controller;
  if (document.activeElement === send || document.activeElement === stop) input.focus();
  send.hidden = running !== null;
  stop.hidden = running === null;
}

/** The view follows a growing reply, unless the reader has scrolled away. @param {Reply} reply */
function draw(reply) {
  const pane = transcript.hidden ? reply.answer.element : transcript;
  const follows = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 80;
  reply.draw();
  if (follows) pane.scrollTop = pane.scrollHeight;
}

/** @param {View} view @param {Info} info */
async function run(view, info) {
  const call = { route: view.route, body: { ...view.body(input.value), ...chosenSettings() }, key: key.value.trim() };
  const reply = new Reply(call, view.render);
  const ended = view.show(input.value, reply);
  const controller = new AbortController();
  setRunning(controller);
  clearError();
  announce("Generating");
  let frame = 0;
  try {
    const deltas = view.read
      ? answer(call, view.read, controller.signal)
      : generate(call, Math.min(ALTERNATIVES, info.max_top_n_tokens), controller.signal);
    for await (const delta of deltas) {
      reply.add(delta);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => draw(reply));
    }
    reply.end();
    announce(reply.spoken);
  } catch (error) {
    reply.end(controller.signal.aborted ? "stopped" : "failed");
    if (controller.signal.aborted) announce("Stopped");
    else showError(error);
    if (error instanceof KeyNeeded) {
      access.hidden = false;
      key.focus();
      key.select();
    }
  }
  draw(reply);
  ended();
  setRunning(null);
}

/** @param {View} view @param {Info} info */
function arrange({ mode, words }, info) {
  document.title = `${info.model_id} · Penstock`;
  document.body.dataset.mode = mode;
  for (const part of document.querySelectorAll(`[data-modes]:not([data-modes~="${mode}"])`)) {
    part.toggleAttribute("hidden", true);
  }
  const context = `${info.max_total_tokens.toLocaleString("en")} tokens of context`;
  const texts = {
    model: info.model_id,
    name: info.model_id.split("/").findLast(Boolean) ?? "",
    facts: [info.model_dtype, info.model_device_type, context].join(" · "),
    "input-label": words.label,
    send: words.action,
    hint: words.hint,
  };
  for (const [id, text] of Object.entries(texts)) find(id, HTMLElement).textContent = text;
  find("input-label", HTMLElement).classList.toggle("unseen", mode === "chat");
  input.placeholder = words.placeholder;
  for (const field of fields) Object.assign(field, { value: "", placeholder: "default" });
  showSettings(mode !== "encoding" && matchMedia("(width >= 64rem)").matches);
  input.focus();
}

/** @param {View} view @param {Info} info */
function listen(view, info) {
  ask.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!settings.checkValidity()) showSettings(true);
    if (!running && settings.reportValidity()) run(view, info);
  });
  access.addEventListener("submit", (event) => {
    event.preventDefault();
    access.hidden = true;
    input.focus();
    ask.requestSubmit();
  });
  input.addEventListener("keydown", (event) => {
    const sends = event.ctrlKey || event.metaKey || (view.mode === "chat" && !event.shiftKey);
    if (event.key !== "Enter" || event.isComposing || !sends) return;
    event.preventDefault();
    ask.requestSubmit();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    hideAlternatives();
    running?.abort();
  });
  stop.addEventListener("click", () => running?.abort());
  toggle.addEventListener("click", () => showSettings(toggle.ariaExpanded !== "true"));
  find("clear", HTMLButtonElement).addEventListener("click", () => {
    running?.abort();
    clearChat();
    clearError();
    input.focus();
  });
}

try {
  /** @type {Info} */
  const info = await (await request("info")).json();
  arrange(viewFor(info), info);
  listen(viewFor(info), info);
} catch (error) {
  showError(error);
}
