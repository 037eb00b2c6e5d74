// Version 0.1.0 kept one conversation in each tab's storage, and the latest in the browser's. They join the list.
// Their images are where they were.

import { addConversation, failure, summaries } from "./library.js";
import { browser, tab } from "./store.js";

// From the content, so that a conversation that several tabs hold is added once.
function idOf(messages) {
  const text = JSON.stringify(messages);
  let hash = 0;
  for (const character of text) hash = (Math.imul(hash, 31) + character.codePointAt(0)) >>> 0;
  return `0-${text.length}-${hash}`;
}

// Resolves to the id of the conversation that this tab would have shown, if any.
export async function migrate() {
  let id;
  for (const store of [browser, tab]) {
    const messages = store.get("messages");
    if (!messages?.length) continue;
    id = idOf(messages);
    if (!summaries.has(id)) await addConversation(id, "", messages);
    if (!failure) store.remove("messages");
  }
  return id;
}
