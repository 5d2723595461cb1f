// What differs by the kind of model: what is sent, and where the reply goes.

import { element, find } from "./dom.js";
import { markdown } from "./markdown.js";

/** @import { Info } from "./api.js" */
/** @import { Render, Reply } from "./reply.js" */
/**
 * @typedef {object} View
 * @property {"chat" | "completion" | "translation" | "encoding"} mode As in the page's `data-modes`.
 * @property {{ label: string, placeholder: string, action: string, hint: string }} words
 * @property {string} route
 * @property {Render} render
 * @property {(text: string) => Record<string, unknown>} body
 * @property {(reply: any) => string} [read] For a route that answers with one object, and not a stream.
 * @property {(text: string, reply: Reply) => () => void} show Returns what to call when the reply has ended.
 */

const input = find("input", HTMLTextAreaElement);
const turns = find("turns", HTMLElement);
/** @type {{ text: string, reply: Reply }[]} */
const exchanges = [];

/** @type {View} */
const chat = {
  mode: "chat",
  words: { label: "Message", placeholder: "Send a message", action: "Send", hint: "" },
  route: "v1/chat/completions",
  render: markdown,
  body(text) {
    const system = find("system", HTMLTextAreaElement).value;
    const earlier = exchanges.flatMap(({ text, reply }) => [
      { role: "user", content: text },
      { role: "assistant", content: reply.answer.text },
    ]);
    const first = system.trim() ? [{ role: "system", content: system }] : [];
    return { messages: [...first, ...earlier, { role: "user", content: text }] };
  },
  show(text, reply) {
    const question = element("p", { class: "question", dir: "auto" }, text);
    turns.append(question, reply.element);
    reply.element.scrollIntoView();
    input.value = "";
    return () => {
      if (!question.isConnected) return;
      if (!reply.isEmpty) {
        exchanges.push({ text, reply });
        return;
      }
      // Nothing came of it, so the message goes back to where it can be sent again.
      question.remove();
      reply.element.remove();
      input.value = [text, input.value].filter(Boolean).join("\n");
    };
  },
};

/** @type {View} */
const translation = {
  mode: "translation",
  words: { label: "Source", placeholder: "The text for the model to read", action: "Run", hint: "Ctrl + Enter" },
  route: "v1/completions",
  render: (text) => [text],
  body: (prompt) => ({ prompt }),
  show(_, reply) {
    find("result", HTMLElement).replaceChildren(reply.element);
    return () => reply.isEmpty && reply.element.remove();
  },
};

/** @type {View} */
const completion = {
  ...translation,
  mode: "completion",
  words: { ...translation.words, label: "Prompt", placeholder: "The text for the model to continue" },
  show(text, reply) {
    reply.answer.element.prepend(element("span", { class: "prompt" }, text));
    return translation.show(text, reply);
  },
};

/** @type {View} */
const classification = {
  ...translation,
  mode: "encoding",
  words: { ...translation.words, label: "Text", placeholder: "The text for the model to classify" },
  route: "predict",
  body: (inputs) => ({ inputs, parameters: { top_k: null } }),
  /** @param {{ label: string, score: number }[]} labels */
  read: (labels) => labels.map(({ label, score }) => `${score.toFixed(4)}  ${label}`).join("\n"),
};

/** @type {View} */
const embedding = {
  ...classification,
  words: { ...classification.words, placeholder: "The text for the model to embed" },
  route: "v1/embeddings",
  body: (input) => ({ input }),
  read: ({ data }) => `[${data[0].embedding.join(", ")}]`,
};

/** @type {View} */
const ranking = {
  ...classification,
  words: { ...classification.words, placeholder: "A query, then a document on each line" },
  route: "v1/rerank",
  body(text) {
    const [query, ...documents] = text.split("\n").filter((line) => line.trim());
    return { query, documents };
  },
  /** @param {{ results: { relevance_score: number, document: { text: string } }[] }} reply */
  read: ({ results }) => results.map((it) => `${it.relevance_score.toFixed(4)}  ${it.document.text}`).join("\n"),
};

/** @param {Info} info */
export function viewFor(info) {
  if (info.task === "feature-extraction") return embedding;
  if (info.labels) return info.labels.length === 1 ? ranking : classification;
  if (info.is_encoder_decoder) return translation;
  return info.has_chat_template ? chat : completion;
}

export function clearChat() {
  exchanges.length = 0;
  turns.replaceChildren();
}
