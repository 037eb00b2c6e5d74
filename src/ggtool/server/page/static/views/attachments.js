// The images above the box, which go with the next message: pasted, dropped or chosen.

import { button, byId, element } from "../dom.js";
import { abilities, changes } from "../models.js";
import { forgetImages, keepImage, thumbnail, urlOf } from "../storage/images.js";
import { BLIND, showProblem } from "./problems.js";

const chooser = byId("files");
export let attached = [];

export function setAttached(ids) {
  attached = ids;
  byId("attached").replaceChildren(...attached.map(tile));
  byId("attached").dispatchEvent(new Event("input", { bubbles: true }));
}

function detach(id) {
  setAttached(attached.filter((other) => other !== id));
  forgetImages([id]).catch(() => {}); // where storage is forbidden, it was never stored
}

function tile(id) {
  const remove = button("×", () => {
    detach(id);
    byId("text").focus();
  });
  return element("div", "", thumbnail(id), Object.assign(remove, { ariaLabel: "Remove this image" }));
}

function checkVision() {
  const isBlind = abilities().sees === false;
  showProblem(isBlind ? new Error(BLIND) : null);
  return !isBlind;
}

function attach(files) {
  if (!checkVision()) return;
  for (const file of files) {
    const id = keepImage(file);
    setAttached([...attached, id]);
    urlOf(id).then((url) => {
      if (url) return;
      detach(id);
      showProblem(new Error(`${file.name} is not an image that can be read. Use a PNG, JPEG, GIF or WebP file.`));
    });
  }
  byId("text").focus();
}

changes.addEventListener("change", () => (byId("attach").ariaDisabled = abilities().sees === false));
byId("attach").addEventListener("click", () => checkVision() && chooser.click());
chooser.addEventListener("change", () => {
  attach([...chooser.files]);
  chooser.value = ""; // or the same file could not be chosen again
});
addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs add a picture of the text that was copied.
  const isText = types.includes("text/plain") && types.includes("text/html");
  if (!files.length || isText || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  attach(files);
});
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page for the file
    if (type === "drop") attach(event.dataTransfer.files);
  });
}
