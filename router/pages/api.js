// The page is an ordinary client of OpenAI's routes. URLs are relative, so it works behind a path prefix.

/** @import { Attachment } from "./attachments.js" */
/**
 * @typedef {object} Info What the page reads from `/info`.
 * @property {string} model_id
 * @property {string} model_dtype
 * @property {string} model_device_type
 * @property {string} task
 * @property {string[]} [labels]
 * @property {boolean} is_encoder_decoder
 * @property {boolean} has_chat_template
 * @property {boolean} [images]
 * @property {string} version
 * @property {number} max_input_tokens
 * @property {number} max_total_tokens
 * @property {number} max_top_n_tokens
 */
/** @typedef {Record<string, unknown> & { file?: Attachment }} Body One with a `file` is sent as a form. */
/** @typedef {{ route: string, body: Body, key: string }} Call */
/** @typedef {{ token: string, logprob: number | null }} Scored */
/** @typedef {Scored & { top_logprobs: Scored[] }} Token */
/** @typedef {{ text: string, reasoning: string, tokens: Token[], finish: string | null, cut?: number }} Delta */
/** @typedef {{ tokens: string[], token_logprobs: number[], top_logprobs: Record<string, number>[] }} Columns */
/**
 * @typedef {object} Choice A chunk's choice, of a chat or of a completion.
 * @property {string} [text]
 * @property {{ content?: string, reasoning_content?: string }} [delta]
 * @property {Columns | { content: Token[] | null } | null} [logprobs]
 * @property {string | null} finish_reason
 */

/** Linux takes no argument of more than 128 KiB. */
const LONGEST_ARGUMENT = 100_000;

export class KeyNeeded extends Error {}

/** An error that the server sent. Only OpenAI's routes give a `code`, and the field at fault as `param`. */
export class ApiError extends Error {
  /** @param {string | { message: string, code?: string, param?: string }} error @param {number} status */
  constructor(error, status) {
    const { message, code, param } = typeof error === "string" ? { message: error } : error;
    super(message);
    this.status = status;
    this.code = code ?? null;
    this.param = param ?? null;
  }
}

/** @param {string} route @param {string} [key] @param {RequestInit} [options] */
export async function request(route, key = "", options = {}) {
  if (/[^ -~]/.test(key)) throw new KeyNeeded("An API key has only ASCII characters.");
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyNeeded(key ? "The server refused that API key." : "This server needs its API key.");
  }
  // A proxy's error may not be JSON.
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error ?? `The server answered ${response.status} ${response.statusText}`, response.status);
}

/** @param {Call} call @param {AbortSignal} signal */
function post({ route, body, key }, signal) {
  const content = body.file
    ? { body: formOf(body) }
    : { body: JSON.stringify(body), headers: { "content-type": "application/json" } };
  return request(route, key, { method: "POST", ...content, signal });
}

/** @param {Body} body */
function formOf({ file, ...fields }) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, String(value));
  form.append("file", file?.file ?? "");
  return form;
}

/**
 * As `generate`, for a reply that comes whole.
 * @param {Call} call
 * @param {(reply: any) => string} read
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Delta>}
 */
export async function* answer(call, read, signal) {
  const response = await post(call, signal);
  yield { ...opening(response), text: read(await response.json()) };
}

/** What a reply's headers say: how many of the texts were cut to fit. @param {Response} response @returns {Delta} */
function opening({ headers }) {
  return { text: "", reasoning: "", tokens: [], finish: null, cut: Number(headers.get("x-truncated-inputs")) };
}

/**
 * @param {Call} call
 * @param {number} alternatives How many to ask for beside each token.
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Delta>}
 */
export async function* generate({ route, body, key }, alternatives, signal) {
  const scores = "messages" in body ? { logprobs: true, top_logprobs: alternatives } : { logprobs: alternatives };
  const response = await post({ route, body: { ...body, ...scores, stream: true }, key }, signal);
  yield opening(response);
  for await (const chunk of chunks(response, (data) => data === "[DONE]")) yield* chunk.choices.map(deltaOf);
}

/** As `generate`, for a recording. @param {Call} call @param {AbortSignal} signal @returns {AsyncGenerator<Delta>} */
export async function* transcribe({ route, body, key }, signal) {
  const response = await post({ route, body: { ...body, stream: true }, key }, signal);
  for await (const { delta } of chunks(response, (data) => JSON.parse(data).type === "transcript.text.done")) {
    yield { text: delta ?? "", reasoning: "", tokens: [], finish: null };
  }
}

/** A stream's objects, up to the event that ends it. @param {Response} response @param {(data: string) => boolean} isLast */
async function* chunks(response, isLast) {
  for await (const data of events(response)) {
    if (isLast(data)) return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error, response.status);
    yield chunk;
  }
  throw new Error("The connection closed before the reply was complete.");
}

/** The data of each server-sent event, until the stream ends or breaks. @param {Response} response */
async function* events(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const read = await reader?.read().catch(() => null);
    if (!read || read.done) return;
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop() ?? "";
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => line.slice("data:".length).trim());
  }
}

/** @param {Choice} choice @returns {Delta} */
function deltaOf({ text, delta, logprobs, finish_reason }) {
  return {
    text: text ?? delta?.content ?? "",
    reasoning: delta?.reasoning_content ?? "",
    tokens: logprobs && "tokens" in logprobs ? tokensOf(logprobs) : (logprobs?.content ?? []),
    finish: finish_reason,
  };
}

/** @param {Columns} columns @returns {Token[]} */
function tokensOf({ tokens, token_logprobs, top_logprobs }) {
  return tokens.map((token, at) => ({
    token,
    logprob: token_logprobs[at],
    top_logprobs: Object.entries(top_logprobs[at] ?? {}).map(([token, logprob]) => ({ token, logprob })),
  }));
}

/**
 * A request as a command for a POSIX shell. It names a variable in place of the key.
 * @param {string} route
 * @param {Body} body
 * @param {boolean} hasKey
 */
export function curl(route, body, hasKey) {
  return [
    `curl ${quoted(new URL(route, location.href).href)}`,
    ...(body.file ? [] : ["-H 'Content-Type: application/json'"]),
    ...(hasKey ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    ...contentFlags(body),
  ].join(" \\\n  ");
}

/** @param {Body} body */
function contentFlags({ file, ...fields }) {
  if (file) {
    const texts = Object.entries(fields).map(([name, value]) => `--form-string ${quoted(`${name}=${value}`)}`);
    return [...texts, `-F ${quoted(`file=@"${file.name.replace(/["\\]/g, "\\$&")}"`)}`];
  }
  const json = JSON.stringify(fields);
  return [new Blob([json]).size > LONGEST_ARGUMENT ? `-d @- <<'JSON'\n${json}\nJSON` : `-d ${quoted(json)}`];
}

/** @param {string} text */
function quoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}
