// What the page remembers while its tab is open, so that leaving it or reloading it loses nothing.

/** @import { Attachment } from "./attachments.js" */
/** @import { Model } from "./picker.js" */
/** @import { SavedTurn } from "./turns.js" */
/**
 * @typedef {object} Saved The API key is never part of it.
 * @property {string} draft
 * @property {Attachment[]} images
 * @property {Record<string, string>} settings
 * @property {boolean} showsSettings
 * @property {boolean} showsProbabilities
 * @property {SavedTurn[]} turns
 */

/** Several servers may share an origin, and a server may come back with another model. @param {Model} model */
function nameFor({ info, name }) {
  return `penstock ${info.version} ${location.pathname} ${name}`;
}

/** @param {Model} model @returns {Saved | null} */
export function load(model) {
  try {
    return JSON.parse(sessionStorage.getItem(nameFor(model)) ?? "null");
  } catch {
    // The browser's settings may forbid storage.
    return null;
  }
}

/** @param {Model} model @param {Saved} saved */
export function store(model, saved) {
  // A browser allows a few megabytes. The tokens' probabilities give way first, and then the images.
  for (const omitted of [["bytes"], ["tokens"], ["tokens", "url"]]) {
    try {
      const text = JSON.stringify(saved, (name, value) => (omitted.includes(name) ? undefined : value));
      sessionStorage.removeItem(nameFor(model));
      sessionStorage.setItem(nameFor(model), text);
      return;
    } catch {
      // It is too large, or storage is forbidden.
    }
  }
}
