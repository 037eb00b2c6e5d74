// A conversation as a file, which the terminal's /save and /load share:
// {"format": "ggtool conversation", "version": 1, "title": ..., "model": ..., "messages": [OpenAI's chat messages]}

import { element } from "../dom.js";
import { newId } from "./database.js";
import { keepImage, urlOf } from "./images.js";
import { addConversation, openConversation, summaries } from "./library.js";

const [FORMAT, VERSION] = ["ggtool conversation", 1];

// A stored message in OpenAI's form, for a file or for the server.
export async function asOpenAi({ role, content, images = [], reasoning_content: thought }) {
  const urls = (await Promise.all(images.map(urlOf))).filter(Boolean);
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  if (content) parts.push({ type: "text", text: content });
  return { role, content: urls.length ? parts : content, reasoning_content: thought || undefined };
}

// The prompt from Settings goes first, unless the conversation came with its own.
export const withSystem = (path, content) =>
  content && path[0]?.role !== "system" ? [{ role: "system", content }, ...path] : path;

export async function exportConversation(id) {
  const [{ title, system }, { path }] = [summaries.get(id), await openConversation(id)];
  const messages = await Promise.all(withSystem(path, system).map(asOpenAi));
  const file = { format: FORMAT, version: VERSION, title, model: path.findLast(({ model }) => model)?.model, messages };
  const href = URL.createObjectURL(new Blob([JSON.stringify(file, null, 2), "\n"], { type: "application/json" }));
  Object.assign(element("a"), { href, download: `${title}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function check(isRight, problem) {
  if (!isRight) throw new Error(problem);
}

// Returns a message with its images as data URLs.
function readMessage(message, index) {
  const [{ role, content, reasoning_content: thought }, name] = [message ?? {}, `message ${index + 1}`];
  const hasRightRole = role === "user" || role === "assistant" || (role === "system" && index === 0);
  check(hasRightRole, `${name} has the role ${JSON.stringify(role)}`);
  check(typeof (thought ?? "") === "string", `the reasoning of ${name} is not text`);
  const [texts, images] = [[], []];
  for (const part of Array.isArray(content) ? content : [{ text: content ?? "" }]) {
    if (role === "user" && /^data:image\//.test(part?.image_url?.url)) images.push(part.image_url.url);
    else if (typeof part?.text === "string") texts.push(part.text);
    else throw new Error(`${name} has a part that is neither text nor a user's image in a data: URL`);
  }
  return { role, content: texts.join("\n"), images, reasoning_content: thought ?? "" };
}

function readFile(text) {
  const { format, version, title, model, messages } = JSON.parse(text) ?? {};
  check(format === FORMAT, "it is not a conversation that ggtool saved");
  check(version === VERSION, `it has version ${version} of the format, and this ggtool reads version ${VERSION}`);
  check(Array.isArray(messages) && messages.length, "it has no messages");
  const asText = (value) => (typeof value === "string" ? value.trim() : "");
  return { title: asText(title), model: asText(model), messages: messages.map(readMessage) };
}

// Resolves to the new conversation's id.
export async function importConversation(file) {
  try {
    const [id, { title, model, messages }] = [newId(), readFile(await file.text())];
    for (const message of messages) {
      message.images = message.images.map(keepImage);
      if (message.role === "assistant") message.model = model;
    }
    await addConversation(id, title, messages);
    return id;
  } catch (error) {
    const cause = error instanceof SyntaxError ? "it is not JSON" : error.message;
    throw new Error(`${file.name} cannot be imported: ${cause}.`);
  }
}
