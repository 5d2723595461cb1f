// Images in a chat, and recordings from a file or the microphone.

import assert from "node:assert/strict";
import {
  alert,
  answer,
  ask,
  assertNoSidewaysScroll,
  comeBack,
  onPage,
  PHONE,
  runCurl,
  sent,
  serve,
  set,
} from "./support.js";

/** @import { Page } from "playwright-core" */

const [vision, whisper] = await Promise.all([
  serve("HuggingFaceTB/SmolVLM-256M-Instruct", "--mm-processor-kwargs", '{"do_image_splitting": false}'),
  serve("openai/whisper-tiny"),
]);

/** A square PNG of one colour, or else of noise, which does not compress. @param {Page} page @param {string} colour */
async function png(page, colour, size = 64) {
  const url = await page.evaluate(
    ({ colour, size }) => {
      const canvas = Object.assign(document.createElement("canvas"), { width: size, height: size });
      const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
      let seed = 1;
      const next = () => {
        seed = (seed * 48271) % 2147483647;
        return seed % 256;
      };
      const noise = Uint8ClampedArray.from({ length: 4 * size * size }, (_, at) => (at % 4 === 3 ? 255 : next()));
      pen.putImageData(new ImageData(noise, size), 0, 0);
      pen.fillStyle = colour || "transparent";
      pen.fillRect(0, 0, size, size);
      return canvas.toDataURL();
    },
    { colour, size },
  );
  return { name: `${colour || "noise"}.png`, mimeType: "image/png", buffer: Buffer.from(url.split(",")[1], "base64") };
}

/** @typedef {Awaited<ReturnType<typeof png>>} Upload */

/** @param {Page} page @param {string} button @param {Upload} file */
async function choose(page, button, file) {
  const [chooser] = await Promise.all([page.waitForEvent("filechooser"), page.getByText(button).click()]);
  await chooser.setFiles(file);
  await page.getByLabel(`Remove ${file.name}`).waitFor();
}

/** @param {Page} page @param {"paste" | "drop"} how @param {Upload} file */
function hand(page, how, { name, mimeType, buffer }) {
  return page.locator("#input").evaluate(
    (input, { how, name, type, bytes }) => {
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], name, { type }));
      const init = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
      input.dispatchEvent(how === "paste" ? new ClipboardEvent(how, init) : new DragEvent(how, init));
    },
    { how, name, type: mimeType, bytes: [...buffer] },
  );
}

/** @param {{ content: string | { type: string }[] }} message */
const kinds = ({ content }) => (typeof content === "string" ? "text" : content.map(({ type }) => type).join(" "));

onPage("the model sees a chosen image, and the next turn still has it after a reload", vision, async (page) => {
  await set(page, { Temperature: 0, "Max tokens": 8 });
  await choose(page, "Add image", await png(page, "red"));
  await ask(page, "What colour is this? Answer in one word.");
  assert.match(await answer(page), /red/i);
  assert.equal(await page.locator("#attachments li").count(), 0);

  await comeBack(page);
  assert.equal(await page.getByAltText("red.png").evaluate((it) => Reflect.get(it, "naturalWidth")), 64);
  assert.deepEqual((await ask(page, "Thanks.")).messages.map(kinds), ["image_url text", "text", "text"]);
});

onPage("images are pasted, dropped and removed, and need no text", vision, async (page) => {
  await set(page, { "Max tokens": 1 });
  await hand(page, "paste", await png(page, "red"));
  await hand(page, "drop", await png(page, "blue"));
  await hand(page, "drop", await png(page, "green"));
  await page.getByLabel("Remove red.png").click();
  await page.getByLabel("Remove green.png").waitFor();
  await page.setViewportSize(PHONE.viewport);
  await assertNoSidewaysScroll(page);
  assert.deepEqual((await ask(page, "")).messages.map(kinds), ["image_url image_url"]);
  const shown = await page.locator(".question img").evaluateAll((all) => all.map((it) => it.getAttribute("alt")));
  assert.deepEqual([shown, await alert(page)], [["blue.png", "green.png"], ""]);
});

onPage("a file that is no image is named, and a refused one goes back to the draft", vision, async (page) => {
  await hand(page, "drop", { name: "notes.txt", mimeType: "text/plain", buffer: Buffer.from("Hi") });
  await page.getByRole("alert").getByText("notes.txt is not an image.").waitFor();
  await choose(page, "Add image", { name: "broken.png", mimeType: "image/png", buffer: Buffer.from("Not a PNG") });
  await ask(page, "Look.");
  assert.match(await alert(page), /PNG, JPEG/);
  assert.equal(await page.locator("#input").inputValue(), "Look.");
  assert.equal(await page.getByLabel("Remove broken.png").count(), 1);
});

onPage("an image that the browser cannot keep is said to be gone, and the text stays", vision, async (page) => {
  await set(page, { "Max tokens": 1 });
  await choose(page, "Add image", await png(page, "", 1300));
  await ask(page, "Look.");
  await page.reload();
  assert.match(await page.locator(".question").innerText(), /noise\.png was too large to keep.*\s+Look\./);
});

onPage("a request that is too long for an argument is copied as a command that works", vision, async (page) => {
  await set(page, { "Max tokens": 1 });
  await choose(page, "Add image", await png(page, "", 220));
  await ask(page, "Look.");
  const { reply } = await runCurl(page);
  assert.equal(reply.usage.completion_tokens, 1);
});

/** A second of a tone, as a WAV file. */
function tone() {
  const samples = Int16Array.from({ length: 16000 }, (_, at) => 8000 * Math.sin(at / 6));
  const header = Buffer.from(
    "RIFF\0\0\0\0WAVEfmt \x10\0\0\0\x01\0\x01\0\x80\x3e\0\0\0\x7d\0\0\x02\0\x10\0data\0\0\0\0",
    "latin1",
  );
  header.writeUInt32LE(36 + samples.byteLength, 4);
  header.writeUInt32LE(samples.byteLength, 40);
  return { name: "tone.wav", mimeType: "audio/wav", buffer: Buffer.concat([header, Buffer.from(samples.buffer)]) };
}

onPage("a recording's text is the route's, with the settings that apply to speech", whisper, async (page) => {
  await page.locator("#send").click();
  assert.equal(await alert(page), "Choose a file, or record one.");
  assert.equal(await page.getByLabel("Top p").isVisible(), false);

  await choose(page, "Choose file", tone());
  await set(page, { "Spoken language": "klingon" });
  await ask(page, "");
  assert.match(await alert(page), /“Spoken language”/);
  await set(page, { "Spoken language": "en" });
  await ask(page, "");
  const body = new FormData();
  body.append("language", "en");
  body.append("file", new Blob([tone().buffer]), "tone.wav");
  const { text } = await (await fetch(`${whisper}v1/audio/transcriptions`, { method: "POST", body })).json();
  assert.ok(text);
  assert.deepEqual([await alert(page), await answer(page)], ["", text]);
});

onPage(
  "what the microphone hears is sent when the recording stops",
  whisper,
  async (page) => {
    await page.getByRole("button", { name: "Record" }).click();
    const stop = page.getByRole("button", { name: "Stop recording" });
    await stop.waitFor();
    // The recording needs some sound in it.
    await page.waitForTimeout(1200);
    await sent(page, () => stop.click());
    assert.equal(await alert(page), "");
    assert.notEqual(await answer(page), "");
    assert.equal(await page.getByLabel("Remove recording.webm").count(), 1);
  },
  { permissions: ["microphone"] },
);
