// The files that go with the next request: a chat's images, or one recording. They come by picker, paste or drop.

import { announce, clearError, element, find, showError } from "./dom.js";

/**
 * @typedef {object} Attachment
 * @property {string} name
 * @property {string} [url] An image, as a data URL. It is missing if the browser had no room to keep it.
 * @property {File} [file] A recording, which is never kept.
 */
/** @typedef {"image" | "audio"} Kind */

/** Browsers give a recording in WebM or MP4 the type of a video. */
const ACCEPTED = { image: "image/*", audio: "audio/*,video/*" };
const list = find("attachments", HTMLElement);
const picker = find("picker", HTMLInputElement);
const attach = find("attach", HTMLButtonElement);
const input = find("input", HTMLTextAreaElement);

/** @type {Kind | null} */
let kind = null;
/** @type {Attachment[]} */
let attached = [];
/** Files are read one batch after another, so that they keep their order. */
let reading = Promise.resolve();

attach.addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  add([...(picker.files ?? [])]);
  // Choosing the same file again is then a change too.
  picker.value = "";
});
document.addEventListener("paste", (event) => {
  // A spreadsheet copies its cells both as text and as a picture, and the text is what was meant.
  if (!event.clipboardData?.files.length || event.clipboardData.types.includes("text/plain")) return;
  event.preventDefault();
  add([...event.clipboardData.files]);
});
for (const name of /** @type {const} */ (["dragover", "drop"])) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    // The browser would leave the page to show the file.
    event.preventDefault();
    if (name === "drop") add([...event.dataTransfer.files]);
  });
}

/** Says what the model reads, and starts with no files. @param {Kind | null} wanted */
export function accept(wanted) {
  kind = wanted;
  attach.hidden = kind === null;
  attach.textContent = kind === "image" ? "Add image" : "Choose file";
  picker.accept = kind ? ACCEPTED[kind] : "";
  picker.multiple = kind === "image";
  set([]);
}

export function current() {
  return attached;
}

/** Waits for the files that are still being read. */
export function settled() {
  return reading;
}

/** @param {Attachment[]} attachments */
export function set(attachments) {
  attached = attachments;
  // An image may be the whole message, and a recording needs no prompt.
  input.required = kind !== "audio" && attached.length === 0;
  list.replaceChildren(...attached.map(item));
}

/** The server is the judge of a file's format, since a browser goes by its name alone. @param {File[]} files */
export function add(files) {
  if (kind === null) return showError("This model reads only text, so it takes no file.");
  if (kind === "audio" && files.length > 1) return showError("The model hears one recording at a time.");
  clearError();
  if (kind === "audio") return set(files.map((file) => ({ name: file.name, file })));
  reading = reading
    .then(async () => {
      const images = await Promise.all(files.map(readImage));
      if (kind === "image") set([...attached, ...images]);
      announce(`Added ${images.map(({ name }) => name).join(", ")}`);
    })
    .catch(showError);
}

/** @param {File} file @returns {Promise<Attachment>} */
function readImage(file) {
  return new Promise((resolve, reject) => {
    if (file.type && !file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve({ name: file.name, url: String(reader.result) }));
    reader.addEventListener("error", () => reject(new Error(`${file.name} cannot be read.`)));
    reader.readAsDataURL(file);
  });
}

/** @param {Attachment} attachment */
export function preview({ name, url }) {
  if (url) return element("img", { class: "picture", src: url, alt: name });
  return element("span", { class: "muted" }, `${name} was too large to keep, and the model no longer sees it.`);
}

/** @param {Attachment} attachment */
function item(attachment) {
  const remove = element("button", { type: "button", "aria-label": `Remove ${attachment.name}` }, "×");
  remove.addEventListener("click", () => {
    set(attached.filter((other) => other !== attachment));
    input.focus();
  });
  return element("li", {}, attachment.file ? element("span", {}, attachment.name) : preview(attachment), remove);
}
