// Finds words in the titles and messages of all conversations, in every version of a message.

import { chatDatabase } from "./database.js";
import { library, summaries } from "./library.js";

const BATCH = 500; // of messages. Reading more at once would hold up typing
const [BEFORE, AFTER] = [20, 80]; // characters of an excerpt, around the match
let stored = null; // a promise of every message, which lasts until something is saved

async function readMessages() {
  const all = [];
  for (let after = null; ;) {
    const batch = await chatDatabase.read(({ messages }) => messages.getAll(after, BATCH));
    all.push(...batch);
    if (batch.length < BATCH) return all;
    after = IDBKeyRange.lowerBound([all.at(-1).chat, all.at(-1).id], true);
  }
}

// Resolves to a map from each matching conversation's id to `{message, excerpt}`, or to `{}` for a title.
export async function search(query) {
  const words = query.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const [pattern, found] = [new RegExp(words.replace(/\s+/g, "\\s+"), "iu"), new Map()];
  for (const { chat, id, content } of await (stored ??= readMessages().catch(() => []))) {
    const at = found.has(chat) ? -1 : content.search(pattern);
    if (at < 0) continue;
    const start = at <= BEFORE ? 0 : at - BEFORE + content.slice(at - BEFORE, at).indexOf(" ") + 1; // of a word
    found.set(chat, { message: id, excerpt: (start ? "…" : "") + content.slice(start, at + AFTER) });
  }
  for (const { id, title } of summaries.values()) if (!found.has(id) && pattern.test(title)) found.set(id, {});
  return found;
}

for (const type of ["list", "saved"]) library.addEventListener(type, () => (stored = null));
