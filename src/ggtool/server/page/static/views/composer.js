// The box that a message is typed in. What is in it outlasts a reload, and so does a message that has no reply yet.

import { byId, growToFit, submitOnEnter } from "../dom.js";
import { imagesIn } from "../storage/images.js";
import { tab } from "../storage/store.js";
import { attached, setAttached } from "./attachments.js";

const box = byId("text");
const unanswered = new Set();

const joined = (texts) => texts.filter(Boolean).join("\n\n");
export const hasMessage = () => Boolean(box.value.trim() || attached.length);

function fit() {
  const frame = box.parentElement;
  frame.style.height = `${frame.offsetHeight}px`; // or measuring would scroll the conversation
  box.style.height = "auto";
  growToFit(box);
  frame.style.height = "";
}

function update() {
  fit();
  const drafts = [...unanswered, { content: box.value, images: attached }];
  tab.set("draft", joined(drafts.map(({ content }) => content)));
  tab.set("draft images", imagesIn(drafts));
}

// Empties the box. Its message must later go to `messageWasAnswered` or `returnMessage`.
export function takeMessage() {
  const message = { role: "user", content: box.value, images: attached };
  unanswered.add(message);
  box.value = "";
  setAttached([]);
  return message;
}

export function messageWasAnswered(message) {
  unanswered.delete(message);
  update();
}

// Puts it before whatever has been typed since.
export function returnMessage(message) {
  unanswered.delete(message);
  box.value = joined([message.content, box.value]);
  setAttached([...message.images, ...attached]);
}

export function showRunning(isRunning) {
  if (!isRunning && document.activeElement === byId("stop")) box.focus();
  byId("stop").hidden = !isRunning;
  byId("send").ariaDisabled = isRunning; // a disabled button would drop the focus
}

box.value = tab.get("draft") ?? "";
byId("draft").addEventListener("input", update);
setAttached(tab.get("draft images") ?? []);
addEventListener("resize", fit);
submitOnEnter(box);
