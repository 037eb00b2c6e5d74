// The list of conversations, with its search, and the dialog that renames, exports or deletes one.
// A row is a link to "#ID", or to "#ID/MESSAGE" for a search's match, so the browser's history and tabs work as usual.

import { arrange, button, byId, element, setText } from "../dom.js";
import { deleteConversation, library, save, summaries } from "../storage/library.js";
import { search } from "../storage/search.js";
import { exportConversation, importConversation } from "../storage/transfer.js";
import { showProblem } from "./problems.js";

const DAY_MS = 24 * 3600 * 1000;
const AGES = Object.entries({ Today: 0, Yesterday: 1, "Past week": 7, "Past month": 30, Older: Infinity }); // in days
const headings = AGES.map(([name]) => element("h2", "", name));
const [side, query, manage] = [byId("side"), byId("search"), byId("manage")];
const rows = new Map();
let current = null; // the id of the conversation in view
let managed = null; // and of the one that the dialog is about

function rowFor({ id, title }, { message, excerpt = "" } = {}) {
  if (!rows.has(id)) {
    const more = button("⋯", () => openDialog(id), "quiet");
    more.ariaLabel = "Rename, export or delete";
    rows.set(id, element("div", "row", element("a", "", element("span"), element("small")), more));
  }
  const link = rows.get(id).firstChild;
  setText(link.firstChild, title);
  setText(link.lastChild, excerpt);
  link.setAttribute("href", message ? `#${id}/${message}` : `#${id}`);
  link.ariaCurrent = id === current ? "page" : null;
  return rows.get(id);
}

async function show() {
  const words = query.value;
  const found = words.trim() ? await search(words) : null;
  if (words !== query.value) return;
  const listed = [...summaries.values()]
    .filter(({ id }) => !found || found.has(id))
    .sort((a, b) => b.updated - a.updated);
  const midnight = new Date().setHours(0, 0, 0, 0);
  const headingOf = ({ updated }) => headings[AGES.findIndex(([, days]) => updated >= midnight - days * DAY_MS)];
  const nodes = listed.flatMap((summary) => [headingOf(summary), rowFor(summary, found?.get(summary.id))]);
  arrange(byId("list"), [...new Set(nodes)]); // a heading stays only before its first row
  byId("list").dataset.ifEmpty = found ? "No chat has that." : "Your chats are kept here, in this browser.";
}

export function markCurrent(id) {
  current = id;
  show();
}

function openDialog(id) {
  [managed, byId("title").value] = [id, summaries.get(id).title];
  manage.showModal();
  byId("title").select();
}

async function importFiles(files) {
  const outcomes = await Promise.allSettled(files.map(importConversation));
  const problems = outcomes.filter(({ reason }) => reason).map(({ reason }) => reason.message);
  side.hidePopover();
  if (problems.length) showProblem(new Error(problems.join(" ")));
  else location.hash = outcomes.at(-1).value;
}

library.addEventListener("list", show);
query.addEventListener("input", show);
side.addEventListener("click", ({ target }) => target.closest("a, #new") && side.hidePopover());
manage.addEventListener("submit", () => {
  const title = byId("title").value.trim();
  if (title) save(managed, [], { title });
});
byId("export").addEventListener("click", () => exportConversation(managed).catch(showProblem));
byId("delete").addEventListener("click", () => {
  byId("doomed").textContent = byId("title").value;
  manage.close();
  byId("confirm").showModal();
});
byId("delete-for-good").addEventListener("click", () => deleteConversation(managed).catch(showProblem));
byId("import").addEventListener("click", () => byId("import-files").click());
byId("import-files").addEventListener("change", ({ target }) => {
  importFiles([...target.files]);
  target.value = ""; // or the same file could not be chosen again
});
