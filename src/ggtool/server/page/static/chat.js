// Ties the page together: which conversation is in view, what sending does, and keeping in touch with the server.

import { useKey } from "./api.js";
import { button, byId, isTouchScreen } from "./dom.js";
import { changes, lookAtModels, modelName } from "./models.js";
import { Run } from "./run.js";
import { forgetStrayImages } from "./storage/images.js";
import {
  createConversation,
  failure,
  library,
  openConversation,
  readSummaries,
  save,
  summaries,
} from "./storage/library.js";
import { migrate } from "./storage/migration.js";
import { exportConversation } from "./storage/transfer.js";
import { attached } from "./views/attachments.js";
import { hasMessage, messageWasAnswered, returnMessage, showRunning, takeMessage } from "./views/composer.js";
import { markCurrent } from "./views/list.js";
import { MarkdownView } from "./views/markdown.js";
import { showContext, showLacks } from "./views/notices.js";
import { needsKey, serverAnswered, showProblem, withdrawOffer } from "./views/problems.js";
import { checkSettings, requestSettings } from "./views/settings.js";
import { Transcript } from "./views/transcript.js";

const LOOK_EVERY_MS = 3000;
const LOOK_PATIENCE_MS = 10_000;
const transcript = new Transcript({ retry, edit, choose });
let current = null; // the conversation in view, once there is one
let hasSwitched = false; // to another model, since that came into view

const canAsk = () => current && !current.run && checkSettings();
const leftOutAt = (id) => current.pathTo(id).at(-1)?.leftOut;

// Resolves to whether anything came. If the context is full, it offers to call `again` with less of the history.
async function ask(question, leftOut, again, onAnswered) {
  const [conversation, run] = [current, new Run(current, question, leftOut)];
  showProblem(null);
  transcript.follow(true);
  try {
    await run.receive(requestSettings(), onAnswered);
  } catch (error) {
    const goOn = button("Leave out the start", () => again(error.leftOut), "primary");
    showProblem(error, error.leftOut && conversation === current ? [goOn, button("New chat", startChat)] : []);
  }
  return run.isAnswered;
}

async function send(leftOut) {
  if (!hasMessage() || !canAsk()) return;
  const [message, parent] = [takeMessage(), current.path.at(-1)?.id ?? null];
  const question = current.newMessage(parent, message);
  const isAnswered = await ask(question, leftOut ?? leftOutAt(parent), send, () => messageWasAnswered(message));
  // If nothing came, the message goes back where it can be changed and sent again.
  if (!isAnswered) returnMessage(message);
}

function retry(reply, leftOut = reply.leftOut) {
  const question = current.pathTo(reply.parent).at(-1);
  if (question?.role === "user" && canAsk()) ask(question, leftOut, (less) => retry(reply, less));
}

function edit(question, content, onAnswered, leftOut = leftOutAt(question.parent)) {
  const mended = current.newMessage(question.parent, { ...question, content });
  if (canAsk()) ask(mended, leftOut, (less) => edit(question, content, onAnswered, less), onAnswered);
}

function choose(version) {
  current.show(version.id);
  save(current.id, [], { shown: version.id });
}

function showSurroundings() {
  const [path, summary] = [current?.path ?? [], summaries.get(current?.id)];
  document.title = [summary?.title, modelName() ?? "ggtool"].filter(Boolean).join(" · ");
  if (summary && !location.hash) history.replaceState(null, "", `#${summary.id}`); // a new chat has just been stored
  showContext(path.findLast(({ timings }) => timings)?.timings);
  showLacks(path, hasSwitched);
}

function showConversation() {
  transcript.show(current);
  showRunning(Boolean(current.run));
  showSurroundings();
}

function showProgress() {
  const { reply } = current.run;
  transcript.showProgress(current.run);
  if (reply.timings) showContext(reply.timings);
}

function bringIntoView(conversation) {
  for (const [type, listener] of Object.entries({ change: showConversation, progress: showProgress })) {
    current?.removeEventListener(type, listener);
    conversation.addEventListener(type, listener);
  }
  [current, hasSwitched] = [conversation, false];
  withdrawOffer();
  showConversation();
  markCurrent(current.id);
  transcript.follow(true);
  byId("log").ariaBusy = false;
}

async function followAddress() {
  const address = location.hash;
  const [id, messageId] = address.slice(1).split("/");
  if (!summaries.has(id)) {
    history.replaceState(null, "", location.pathname + location.search);
    return bringIntoView(createConversation());
  }
  const conversation = await openConversation(id);
  if (address !== location.hash) return;
  const match = conversation.pathTo(messageId).at(-1);
  if (match && !conversation.run && !conversation.path.includes(match)) conversation.show(match.id);
  bringIntoView(conversation);
  if (match) transcript.scrollTo(match);
}

function startChat() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  followAddress();
  byId("text").focus();
}

async function look() {
  try {
    await lookAtModels(AbortSignal.timeout(LOOK_PATIENCE_MS));
    serverAnswered();
    MarkdownView.resumeStalled();
  } catch (error) {
    if (!current?.run) showProblem(error); // a server that is stopping still finishes its replies
  }
}

async function keepLooking() {
  for (;;) {
    if (!document.hidden && !needsKey()) await look();
    await new Promise((resolve) => {
      document.onvisibilitychange = resolve;
      setTimeout(resolve, LOOK_EVERY_MS);
    });
  }
}

byId("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  byId("text").focus();
  navigator.storage?.persist(); // or a browser that is short of room may clear the chats
  send();
});
byId("stop").addEventListener("click", () => current.run?.stop());
addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing && !document.querySelector("dialog[open], :popover-open")) current?.run?.stop();
});
byId("new").addEventListener("click", startChat);
byId("export-unsaved").addEventListener("click", () => summaries.has(current.id) && exportConversation(current.id));
byId("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  await look();
  if (!needsKey()) byId("text").focus();
});
addEventListener("hashchange", () => followAddress().then(() => isTouchScreen() || byId("text").focus(), showProblem));
byId("settings").addEventListener("close", showSurroundings);
library.addEventListener("list", showSurroundings);
library.addEventListener("deleted", ({ detail: id }) => id === current?.id && followAddress());
changes.addEventListener("change", showSurroundings);
changes.addEventListener("switch", () => {
  hasSwitched = true;
  showProblem(null);
});

keepLooking();
await readSummaries();
const migrated = await migrate();
if (migrated && !location.hash) history.replaceState(null, "", `#${migrated}`);
await followAddress();
if (!failure) forgetStrayImages(attached).catch(() => {}); // they are tried again at the next start
