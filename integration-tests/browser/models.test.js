// The picker of a server with several models, and keys that have the right to some of them.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { alert, answer, ask, assertNoSidewaysScroll, onPage, PHONE, scratchFile, serve } from "./support.js";

/** @import { Page } from "playwright-core" */

const [T5, MINILM] = ["google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"];
const SOURCE = "translate English to German: The house is wonderful.";
const entry = (/** @type {string} */ key, /** @type {string[]} */ models) => ({
  hash: `sha256:${createHash("sha256").update(key).digest("hex")}`,
  models,
});
const keys = await scratchFile("keys.json", JSON.stringify({ a: entry("ka", [T5]), b: entry("kb", [MINILM]) }));
const [open, guarded] = await Promise.all([
  serve(T5, "--model-id", MINILM),
  serve(T5, "--model-id", MINILM, "--api-keys-file", keys),
]);

/** @param {Page} page @param {string} model @param {string} label What that model's view calls its input. */
async function pick(page, model, label) {
  await page.getByLabel("Model", { exact: true }).selectOption(model);
  await page.locator("#input-label", { hasText: label }).waitFor();
}

onPage("each model has its own view and result, and the address keeps the choice", open, async (page) => {
  assert.equal((await ask(page, SOURCE)).model, T5);
  await pick(page, MINILM, "Text");
  assert.deepEqual([await page.locator("#input").inputValue(), await page.locator(".reply").count()], ["", 0]);
  assert.deepEqual(await ask(page, "Morning."), { model: MINILM, input: "Morning.", truncate: true });
  assert.equal(await page.getByRole("button", { name: "Settings" }).count(), 0);

  await page.reload();
  assert.equal(JSON.parse(await answer(page)).length, 384);
  await pick(page, T5, "Source");
  assert.deepEqual(
    [await page.locator("#input").inputValue(), await answer(page)],
    [SOURCE, "Das Haus ist wunderbar."],
  );
  assert.equal(await page.getByRole("button", { name: "Settings" }).count(), 1);
  await page.setViewportSize(PHONE.viewport);
  await assertNoSidewaysScroll(page);
});

onPage("a model that cannot be described leaves the last one chosen", open, async (page) => {
  await page.route("**/info?*", (route) => route.fulfill({ status: 503, json: { error: "it has failed" } }));
  await page.getByLabel("Model", { exact: true }).selectOption(MINILM);
  await page.getByRole("alert").getByText("it has failed").waitFor();
  assert.equal(await page.getByLabel("Model", { exact: true }).inputValue(), T5);
});

onPage("a server that lists nothing without a key asks for one first", guarded, async (page) => {
  assert.match(await alert(page), /needs its API key/);
  await page.keyboard.type("kb");
  await page.keyboard.press("Enter");
  await page.locator("#model", { hasText: MINILM }).waitFor();
  await ask(page, "Morning.");
  assert.deepEqual([JSON.parse(await answer(page)).length, await alert(page)], [384, ""]);
});
