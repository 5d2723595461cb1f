// The views of a model that has only an encoder.

import assert from "node:assert/strict";
import { answer, ask, onPage, serve } from "./support.js";

const models = ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"];
const [embedder, ranker] = await Promise.all(models.map((model) => serve(model)));

onPage("an embedding is shown as a list, with no settings for generating", embedder, async (page) => {
  assert.deepEqual(await ask(page, "A fine morning."), { input: "A fine morning." });
  assert.equal(JSON.parse(await answer(page)).length, 384);
  assert.equal(await page.getByRole("button", { name: "Settings" }).count(), 0);
});

onPage("the lines after the first are ranked for it", ranker, async (page) => {
  await ask(page, "What feeds a turbine?\nA pen for <b>sheep</b>.\n\nA penstock feeds water to a turbine.");
  assert.match(await answer(page), /^\S+ {2}A penstock .*\n\S+ {2}A pen for <b>sheep<\/b>\.$/);
});

const LONG = "water ".repeat(2000);

onPage("a text that was cut to fit is said to be, and one that fits is not", embedder, async (page) => {
  await ask(page, LONG);
  assert.match(await page.getByRole("note").innerText(), /^A text was too long and had to be cut/);
  await ask(page, "A fine morning.");
  assert.equal(await page.getByRole("note").count(), 0);
});

onPage("the documents that were cut are counted", ranker, async (page) => {
  await ask(page, `What feeds a turbine?\n${LONG}\nA penstock.\n${LONG}`);
  assert.match(await page.getByRole("note").innerText(), /^2 texts were too long/);
});
