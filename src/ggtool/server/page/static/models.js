// Which models the server has, and which of them is chosen. Looking never loads or wakes one.

import { jsonOf } from "./api.js";
import { byId } from "./dom.js";
import { browser } from "./storage/store.js";

const picker = byId("picker");
let entries = [];
let wanted = browser.get("model");
let described = null; // the entry that `props` belongs to, as JSON

export let props = null; // of the chosen model, if it has loaded
export const changes = new EventTarget(); // "change" follows any news of that model, and "switch" the choice of another

const stateOf = (entry) => entry?.status?.value ?? "loaded";

function chosen() {
  const isUp = (entry) => stateOf(entry) !== "unloaded";
  return entries.find(({ id }) => id === wanted) ?? entries.find(isUp) ?? entries[0];
}

const hasFailed = () => chosen()?.status?.failed && stateOf(chosen()) === "unloaded";
export const modelName = () => chosen()?.id;
export const modelIsReady = () => stateOf(chosen()) === "loaded";
export const contextSize = () => chosen()?.meta?.n_ctx;

// Each is undefined while it is not known. Only a model that has loaded shows its template.
export function abilities() {
  const inTemplate = (pattern) => (props ? pattern.test(props.chat_template) : undefined);
  return {
    sees: hasFailed() ? undefined : chosen()?.architecture.input_modalities.includes("image"),
    thinks: inTemplate(/<\/?think>|enable_thinking/),
    takesEffort: inTemplate(/reasoning_effort/),
  };
}

function show() {
  const names = entries.map(({ id }) => id);
  if (String(names) !== String([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  if (picker.value !== modelName()) picker.value = modelName(); // setting it would disturb an open list
  picker.hidden = names.length < 2;
  byId("model").hidden = !picker.hidden;
  byId("model").textContent = modelName() ?? "No models";
  const states = { unloaded: "loads when you send", loading: "loading", sleeping: "asleep" };
  byId("about").textContent = hasFailed() ? "failed last time" : (states[stateOf(chosen())] ?? props?.backend ?? "");
}

async function describe(signal) {
  const entry = chosen();
  const description = JSON.stringify(entry);
  if (description !== described) {
    const query = new URLSearchParams({ model: entry?.id, autoload: false });
    const hasProps = entry && ["loaded", "sleeping"].includes(stateOf(entry));
    const found = hasProps ? await jsonOf(`props?${query}`, { signal }).catch(() => null) : null;
    if (entry !== chosen()) return;
    [props, described] = [found, found || !hasProps ? description : null];
  }
  show();
  changes.dispatchEvent(new Event("change"));
}

export async function lookAtModels(signal) {
  entries = (await jsonOf("v1/models", { signal })).data;
  if (!entries.some(({ id }) => id === wanted)) wanted = modelName(); // or it would follow what other clients load
  await describe(signal);
}

picker.addEventListener("change", () => {
  wanted = picker.value;
  browser.set("model", wanted);
  [props, described] = [null, null];
  changes.dispatchEvent(new Event("switch"));
  describe();
});
