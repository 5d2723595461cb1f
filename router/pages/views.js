// What differs by the kind of model: what is sent, and how the reply is read.

import { markdown } from "./markdown.js";

/** @import { Body, Info } from "./api.js" */
/** @import { Render } from "./reply.js" */
/** @import { Question, Turn } from "./turns.js" */
/**
 * @typedef {object} View
 * @property {"chat" | "completion" | "translation" | "encoding" | "speech"} mode As in the page's `data-modes`.
 * @property {{ label: string, placeholder: string, action: string, hint: string }} words
 * @property {string} route
 * @property {Render} render
 * @property {(question: Question, earlier: Turn[]) => Body} body
 * @property {(reply: any) => string} [read] For a route that answers with one object, and not a stream.
 */

/** @type {View} */
const chat = {
  mode: "chat",
  words: { label: "Message", placeholder: "Send a message", action: "Send", hint: "" },
  route: "v1/chat/completions",
  render: markdown,
  body(asked, earlier) {
    const history = earlier.flatMap(({ question, reply }) => [
      { role: "user", content: contentOf(question) },
      { role: "assistant", content: reply.answer.text },
    ]);
    const first = asked.system ? [{ role: "system", content: asked.system }] : [];
    return { messages: [...first, ...history, { role: "user", content: contentOf(asked) }] };
  },
};

/** @param {Question} question */
function contentOf({ text, files }) {
  const images = files.flatMap(({ url }) => (url ? [{ type: "image_url", image_url: { url } }] : []));
  return images.length === 0 ? text : [...images, ...(text ? [{ type: "text", text }] : [])];
}

/** @type {View} */
const translation = {
  mode: "translation",
  words: { label: "Source", placeholder: "The text for the model to read", action: "Run", hint: "Ctrl + Enter" },
  route: "v1/completions",
  render: (text) => [text],
  body: ({ text }) => ({ prompt: text }),
};

/** @type {View} */
const completion = {
  ...translation,
  mode: "completion",
  words: { ...translation.words, label: "Prompt", placeholder: "The text for the model to continue" },
};

/** An encoder's text is cut to fit, and the reply says that it was. @type {View} */
const classification = {
  ...translation,
  mode: "encoding",
  words: { ...translation.words, label: "Text", placeholder: "The text for the model to classify" },
  route: "predict",
  body: ({ text }) => ({ inputs: text, parameters: { top_k: null, truncation: true } }),
  /** @param {{ label: string, score: number }[]} labels */
  read: (labels) => labels.map(({ label, score }) => `${score.toFixed(4)}  ${label}`).join("\n"),
};

/** @type {View} */
const embedding = {
  ...classification,
  words: { ...classification.words, placeholder: "The text for the model to embed" },
  route: "v1/embeddings",
  body: ({ text }) => ({ input: text, truncate: true }),
  read: ({ data }) => `[${data[0].embedding.join(", ")}]`,
};

/** @type {View} */
const ranking = {
  ...classification,
  words: { ...classification.words, placeholder: "A query, then a document on each line" },
  route: "v1/rerank",
  body({ text }) {
    const [query, ...documents] = text.split("\n").filter((line) => line.trim());
    return { query, documents };
  },
  /** @param {{ results: { relevance_score: number, document: { text: string } }[] }} reply */
  read: ({ results }) => results.map((it) => `${it.relevance_score.toFixed(4)}  ${it.document.text}`).join("\n"),
};

/** @type {View} */
const transcription = {
  ...translation,
  mode: "speech",
  words: {
    label: "Prompt",
    placeholder: "Drop a recording here. Names or earlier words that you type guide the spelling.",
    action: "Transcribe",
    hint: "",
  },
  route: "v1/audio/transcriptions",
  body: ({ text, files }) => ({ ...(text && { prompt: text }), file: files[0] }),
};

/** @param {Info} info */
export function viewFor(info) {
  if (info.task === "automatic-speech-recognition") return transcription;
  if (info.task === "feature-extraction") return embedding;
  if (info.labels) return info.labels.length === 1 ? ranking : classification;
  if (info.is_encoder_decoder) return translation;
  return info.has_chat_template ? chat : completion;
}
