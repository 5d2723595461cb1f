// Records from the microphone, in whatever format the browser writes.

import { announce, clearError, find, showError } from "./dom.js";

const button = find("record", HTMLButtonElement);

/** @type {MediaRecorder | null} */
let recorder = null;
let isAsking = false;

/** @param {(recording: File) => void} take Gets each recording when it ends. */
export function onRecording(take) {
  button.addEventListener("click", async () => {
    if (recorder) return recorder.stop();
    if (isAsking) return;
    isAsking = true;
    await start(take).catch((error) => showError(explain(error)));
    isAsking = false;
  });
}

/** Turns the microphone off, and drops what it heard. */
export function discard() {
  if (!recorder) return;
  recorder.ondataavailable = null;
  recorder.stop();
}

/** @param {(recording: File) => void} take */
async function start(take) {
  if (!isSecureContext) throw new Error("A browser lends its microphone only to a page on https or localhost.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  clearError();
  recorder = new MediaRecorder(stream);
  recorder.ondataavailable = ({ data }) => {
    const extension = data.type.match(/\/(\w+)/)?.[1] ?? "webm";
    take(new File([data], `recording.${extension}`, { type: data.type }));
  };
  recorder.onstop = () => {
    for (const track of stream.getTracks()) track.stop();
    recorder = null;
    show(false);
  };
  recorder.start();
  show(true);
}

/** @param {boolean} isRecording */
function show(isRecording) {
  button.textContent = isRecording ? "Stop recording" : "Record";
  button.classList.toggle("recording", isRecording);
  if (isRecording) announce("Recording");
}

/** @param {Error} error */
function explain(error) {
  if (error.name === "NotAllowedError") return "The browser refused the microphone. Allow it for this page.";
  return error.name === "NotFoundError" ? "The browser found no microphone." : error;
}
