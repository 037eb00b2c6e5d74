// The settings dialog, which all tabs share. A field that is empty is not sent, so the server's default holds.

import { byId } from "../dom.js";
import { abilities, changes, props } from "../models.js";
import { browser } from "../storage/store.js";
import { showProblem } from "./problems.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
const numbers = fields.filter(({ type }) => type === "number");
let beforeReset = null; // what the reset took away, while it can be undone

const valuesOf = (inputs) => Object.fromEntries(inputs.map(({ name, value }) => [name, value]));

function show(values) {
  for (const field of fields) {
    if (field.name in values && field.value !== values[field.name]) field.value = values[field.name];
  }
  byId("open-settings").classList.toggle(
    "changed",
    fields.some(({ value }) => value.trim()),
  );
}

// Only these fields are written, since another tab may have changed the others.
function change(values, undoing = null) {
  beforeReset = undoing;
  byId("reset").textContent = beforeReset ? "Undo reset" : "Reset";
  show(values);
  if (!browser.set("settings", { ...browser.get("settings"), ...values })) {
    showProblem(new Error("The browser cannot store these settings, so they last only until this tab is reloaded."));
  }
}

function showModel() {
  for (const input of numbers) {
    const value = props?.default_generation_settings.params[input.name];
    input.placeholder = value < 0 ? "No limit" : (value ?? "Default");
  }
  const { thinks, takesEffort } = abilities();
  form.elements.thinking.disabled = thinks === false;
  form.elements.reasoning_effort.disabled = takesEffort === false;
  const lack = thinks === false ? "This model does not think." : "This model has no levels of effort.";
  Object.assign(byId("unused"), { textContent: lack, hidden: thinks !== false && takesEffort !== false });
}

// If one is not valid, this opens the dialog at it.
export function checkSettings() {
  if (!form.checkValidity()) dialog.showModal();
  return form.reportValidity();
}

export const asksForThinking = () =>
  form.elements.thinking.value === "on" || form.elements.reasoning_effort.value !== "";

// The fields of a request, and `system`.
export function requestSettings() {
  const { thinking, ...settings } = valuesOf(fields.filter(({ value, disabled }) => value.trim() && !disabled));
  for (const { name } of numbers.filter(({ name }) => name in settings)) settings[name] = Number(settings[name]);
  if (thinking) settings.chat_template_kwargs = { enable_thinking: thinking === "on" };
  return settings;
}

show(browser.get("settings") ?? {});
addEventListener("storage", () => show(browser.get("settings") ?? {}));
for (const type of ["input", "change"]) form.addEventListener(type, ({ target }) => change(valuesOf([target])));
byId("reset").addEventListener("click", () => {
  if (beforeReset) return change(beforeReset);
  const others = fields.filter(({ name }) => name !== "system");
  const values = valuesOf(others);
  for (const field of others) field.value = ""; // which also clears text that is no number
  change(valuesOf(others), values);
});
byId("open-settings").addEventListener("click", () => dialog.showModal());
dialog.addEventListener("close", () => byId("text").focus());
changes.addEventListener("change", showModel);
