// Real servers and a real browser. Whatever is started here ends with the test file.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { EventEmitter, once } from "node:events";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import http from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after, test } from "node:test";
import { promisify } from "node:util";
import { chromium } from "playwright-core";

/** @import { BrowserContextOptions, Page } from "playwright-core" */

export const PHONE = { viewport: { width: 360, height: 700 }, isMobile: true, hasTouch: true };

/** A name that the browser resolves to this machine, as after DNS rebinding. */
export const FOREIGN = "foreign.test";

export const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: [`--host-resolver-rules=MAP ${FOREIGN} 127.0.0.1`, "--no-proxy-server", "--use-fake-device-for-media-stream"],
});
after(() => browser.close());

/** Starts the binary, and returns its URL. @param {string} model @param {string[]} flags */
export async function serve(model, ...flags) {
  const address = ["--hostname", "127.0.0.1", "--port", "0"];
  const server = spawn(process.env.PENSTOCK ?? "", ["--model-id", model, ...address, ...flags]);
  process.once("exit", () => server.kill("SIGKILL"));
  after(() => server.kill("SIGKILL"));
  let log = "";
  for await (const line of createInterface(server.stderr)) {
    log += `${line}\n`;
    const found = line.match(/curl (127\.0\.0\.1:\d+)/);
    if (!found) continue;
    setImmediate(() => server.stderr.resume());
    return `http://${found[1]}/`;
  }
  throw new Error(`it did not start:\n${log}`);
}

/** Writes a file, and returns its path. @param {string} name @param {string | Buffer} contents */
export async function scratchFile(name, contents) {
  const folder = await mkdtemp(join(tmpdir(), "penstock-"));
  after(() => rm(folder, { recursive: true }));
  await writeFile(join(folder, name), contents);
  return join(folder, name);
}

/** Serves another origin, and returns it. @param {http.RequestListener} answer */
export async function site(answer) {
  const server = http.createServer(answer).listen(0, "127.0.0.1").unref();
  await once(server, "listening");
  return `http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (server.address()).port}`;
}

/**
 * @param {string} url
 * @param {string | undefined} path
 * @param {http.IncomingMessage} request
 * @param {http.ServerResponse} response
 */
function forward(url, path, request, response) {
  const upstream = http.request(url, { path, method: request.method, headers: request.headers }, (reply) =>
    reply.pipe(response.writeHead(reply.statusCode ?? 502, reply.headers)),
  );
  request.pipe(upstream);
}

/** A proxy that has the server under a path, and nothing else. @param {string} url */
export async function behindPrefix(url) {
  const origin = await site((request, response) => {
    const [, path] = request.url?.match(/^\/models\/one(\/.*)/) ?? [];
    if (path) forward(url, path, request, response);
    else response.writeHead(404).end();
  });
  return `${origin}/models/one/`;
}

/** A proxy that leaves the reply to each POST for the test to write. @param {string} url */
export async function withHeldReplies(url) {
  const held = new EventEmitter();
  const origin = await site((request, response) => {
    if (request.method === "POST") held.emit("reply", response);
    else forward(url, request.url, request, response);
  });
  /** @returns {Promise<http.ServerResponse>} */
  const nextReply = async () => (await once(held, "reply"))[0];
  return { url: `${origin}/`, nextReply };
}

/**
 * A test of the page at `url`. It also fails on a script's error, a breach of the Content-Security-Policy, a dialog,
 * or a request to anywhere but the page's own folder.
 * @param {string} name
 * @param {string} url
 * @param {(page: Page) => Promise<void>} check
 * @param {BrowserContextOptions} [options]
 */
export function onPage(name, url, check, options) {
  test(name, async (context) => {
    const page = await browser.newPage(options);
    context.after(() => page.close());
    page.setDefaultTimeout(120_000);
    /** @type {unknown[]} */
    const faults = [];
    page.on("pageerror", (error) => faults.push(error));
    page.on("dialog", (dialog) => faults.push(dialog.message()) && dialog.dismiss());
    page.on("console", (line) => /Content.Security.Policy/i.test(line.text()) && faults.push(line.text()));
    const isOwn = (/** @type {string} */ to) => to.startsWith(new URL(".", url).href) || to.startsWith("data:");
    page.on("request", (sent) => isOwn(sent.url()) || faults.push(sent.url()));
    await page.goto(url);
    await page.locator(".subject:not(:empty), #access:not([hidden])").first().waitFor({ state: "attached" });
    await check(page);
    assert.deepEqual(faults, []);
  });
}

/** Fills in settings by their labels. @param {Page} page @param {Record<string, string | number>} settings */
export async function set(page, settings) {
  for (const [label, value] of Object.entries(settings)) await page.getByLabel(label).fill(String(value));
}

/** Does what sends a request, waits for its end, and returns its body. @param {Page} page @param {() => Promise<void>} act */
export async function sent(page, act) {
  const [request] = await Promise.all([page.waitForRequest((it) => it.method() === "POST"), act()]);
  await page.locator("#stop").waitFor({ state: "hidden" });
  return request.headers()["content-type"] === "application/json" ? request.postDataJSON() : null;
}

/** @param {Page} page @param {string} text */
export async function ask(page, text) {
  await page.locator("#input").fill(text);
  return sent(page, () => page.locator("#send").click());
}

/** The text of the last reply. @param {Page} page */
export async function answer(page) {
  return (await page.locator(".reply > div > .text").last().textContent()) ?? "";
}

/** The error that is shown, if any. @param {Page} page */
export async function alert(page) {
  return (await page.getByRole("alert").textContent()) ?? "";
}

/** Follows the link to the API's reference, and returns. @param {Page} page @param {() => Promise<unknown>} [back] */
export async function comeBack(page, back = () => page.goBack()) {
  await page.getByRole("link", { name: "API" }).click();
  await page.locator(".route").first().waitFor();
  await back();
  await page.locator("#model:not(:empty)").waitFor();
}

/** Copies the last request as curl, pastes it, and runs it in a shell. @param {Page} page */
export async function runCurl(page, variables = {}) {
  await page.getByRole("button", { name: "Copy as curl" }).last().click();
  await page.getByRole("button", { name: "Copied" }).waitFor();
  await page.locator("#input").fill("");
  await page.keyboard.press("ControlOrMeta+V");
  const command = await page.locator("#input").inputValue();
  // This curl prints the body that it was given before it sends it.
  const script = `curl() { for last; do :; done; printf '%s\\n' "$last"; command curl "$@"; }\n${command}`;
  const { stdout } = await promisify(execFile)("sh", [await scratchFile("curl.sh", script)], {
    env: { PATH: process.env.PATH, ...variables },
  });
  const [body, reply] = stdout.split("\n").map((line) => (line === "@-" ? null : JSON.parse(line)));
  return { command, body, reply };
}

/** @param {Page} page */
export async function assertNoSidewaysScroll(page) {
  const wide = await page
    .locator("html, main, #transcript, #settings")
    .evaluateAll((parts) =>
      parts.filter((part) => part.scrollWidth > part.clientWidth).map((it) => it.id || it.tagName),
    );
  assert.deepEqual(wide, []);
}
