// The choice among a server's models and adapters. It stands in the address, so that a reload or a link keeps it.

import { request } from "./api.js";
import { element, find } from "./dom.js";

/** @import { Info } from "./api.js" */
/** @typedef {{ info: Info, name: string, named: { model?: string } }} Model `named` is what a request says of it. */

const select = find("models", HTMLSelectElement);

/** Lists the models that `key` may use, and keeps the choice if it is one of them. @param {string} key */
export async function list(key) {
  /** @type {{ data: { id: string }[] }} */
  const { data } = await (await request("v1/models", key)).json();
  const wanted = select.value || new URL(location.href).searchParams.get("model");
  select.replaceChildren(...data.map(({ id }) => element("option", { value: id }, id)));
  if (data.some(({ id }) => id === wanted)) select.value = wanted ?? "";
  select.hidden = data.length < 2;
  find("model", HTMLElement).hidden = !select.hidden;
}

/** It is null if the choice has changed meanwhile. @param {string} key @returns {Promise<Model | null>} */
export async function chosen(key) {
  const model = select.value;
  const query = select.hidden ? "" : `?${new URLSearchParams({ model })}`;
  /** @type {Info} */
  const info = await (await request(`info${query}`, key)).json();
  if (select.value !== model) return null;
  if (query) history.replaceState(null, "", query);
  return { info, name: model, named: query ? { model } : {} };
}

/** @param {string} name */
export function show(name) {
  select.value = name;
}

/** @param {() => void} change */
export function onChange(change) {
  select.addEventListener("change", change);
}
