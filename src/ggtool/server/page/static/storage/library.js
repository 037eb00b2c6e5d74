// All the conversations that the browser keeps. A tab writes only the messages and fields that it changed, and then
// tells the other tabs, so none overwrites another. What cannot be written waits in memory for the next try.

import { Conversation } from "./conversation.js";
import { chatDatabase, keysOf, newId } from "./database.js";
import { forgetImages, imagesIn, storeImage } from "./images.js";

const TITLE = /^.{0,80}/u; // of the first question
const RETRY_MS = 2000; // after a failed write. A browser may free the room of a deleted chat only some time later
const otherTabs = new BroadcastChannel(`ggtool ${location.pathname}`);
const opened = new Map(); // promises of conversations, by id
const unsaved = new Map(); // {fields, messages}, by id
const deleted = new Set();
let writing = Promise.resolve();
let retry;

export const summaries = new Map();
export let failure = null; // why something is unsaved
// "list" follows a change of the summaries, "saved" each try to write, and "deleted" has the id as its `detail`.
export const library = new EventTarget();

const announce = (type, detail) => library.dispatchEvent(new CustomEvent(type, { detail }));

export async function readSummaries() {
  // Where storage is forbidden the list starts empty, and the first save says why.
  const stored = await chatDatabase.read((stores) => stores.summaries.getAll()).catch(() => []);
  for (const summary of stored) summaries.set(summary.id, { ...summary, ...summaries.get(summary.id) });
  announce("list");
}

export function createConversation(id = newId()) {
  const conversation = new Conversation(id);
  opened.set(id, Promise.resolve(conversation));
  return conversation;
}

export function openConversation(id) {
  if (!opened.has(id)) {
    const reading = chatDatabase.read(({ messages }) => messages.getAll(keysOf(id)));
    const conversation = reading.then((messages) => new Conversation(id, messages, summaries.get(id)?.shown));
    opened.set(id, conversation);
  }
  return opened.get(id);
}

export function titleFor(messages) {
  const text = messages.find(({ role, content }) => role === "user" && content.trim())?.content ?? "";
  return text.replace(/\s+/g, " ").trim().match(TITLE)[0] || "Untitled";
}

// Adds a conversation that was had elsewhere.
export function addConversation(id, title, messages) {
  const idAt = (index) => (index < 0 ? null : `0-${index}`);
  const chain = messages.map((message, index) => ({ ...message, chat: id, id: idAt(index), parent: idAt(index - 1) }));
  createConversation(id).merge(chain);
  return save(id, chain, { title: title || titleFor(messages), updated: Date.now(), shown: chain.at(-1).id });
}

function updateSummary(id, fields) {
  if (!fields) return;
  summaries.set(id, { ...summaries.get(id), ...fields, id });
  announce("list");
}

async function write(id, { fields, messages }) {
  await Promise.all(imagesIn(messages).map(storeImage));
  await chatDatabase.write((stores) => {
    if (deleted.has(id)) return;
    for (const message of messages) stores.messages.put(message);
    if (!fields) return stores.messages.transaction.commit(); // at once, since the tab may be closing
    stores.summaries.get(id).onsuccess = ({ target }) => stores.summaries.put({ ...target.result, ...fields, id });
  });
  if (!deleted.has(id)) otherTabs.postMessage({ id, fields, messages });
}

async function writeUnsaved() {
  let error = null;
  for (const [id, change] of [...unsaved]) {
    try {
      await write(id, change);
      if (unsaved.get(id) === change) unsaved.delete(id); // or else it has grown meanwhile
    } catch (cause) {
      error = cause;
    }
  }
  failure = error;
  clearTimeout(retry);
  if (failure) retry = setTimeout(saveWaiting, RETRY_MS);
  announce("saved");
}

export const saveWaiting = () => (writing = writing.then(writeUnsaved));

// Stores messages of a conversation and any fields of its summary. Once it resolves, `failure` tells how that went.
export function save(id, messages, fields) {
  if (!deleted.has(id)) {
    const waiting = unsaved.get(id);
    unsaved.set(id, {
      fields: (fields ?? waiting?.fields) && { ...waiting?.fields, ...fields },
      messages: [...new Set([...(waiting?.messages ?? []), ...messages])],
    });
    updateSummary(id, fields);
  }
  return saveWaiting();
}

// Every tab does this, since one may have stored a growing reply before it heard of the deletion.
async function erase(id) {
  deleted.add(id);
  unsaved.delete(id);
  let images = [];
  await chatDatabase.write((stores) => {
    stores.messages.getAll(keysOf(id)).onsuccess = ({ target }) => (images = imagesIn(target.result));
    stores.messages.delete(keysOf(id));
    stores.summaries.delete(id);
  });
  const conversation = await opened.get(id);
  conversation?.run?.stop();
  await forgetImages([...images, ...imagesIn(conversation?.path ?? [])]); // which may have been unsaved
  for (const map of [summaries, opened]) map.delete(id);
  announce("list");
  announce("deleted", id);
  await saveWaiting(); // there may be room now for the others
}

export async function deleteConversation(id) {
  await erase(id);
  otherTabs.postMessage({ id, isDeleted: true });
}

otherTabs.addEventListener("message", async ({ data: { id, fields, messages, isDeleted } }) => {
  if (isDeleted) return erase(id);
  if (deleted.has(id)) return;
  updateSummary(id, fields);
  (await opened.get(id))?.merge(messages);
});
addEventListener("beforeunload", (event) => failure && event.preventDefault());
