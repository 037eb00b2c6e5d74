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
  check(
    ["user", "assistant", ...(index ? [] : ["system"])].includes(role),
    `${name} has the role ${JSON.stringify(role)}`,
  );
  check(typeof (thought ?? "") === "string", `the reasoning of ${name} is not text`);
  const [texts, images] = [[], []];
  for (const part of Array.isArray(content) ? content : [{ type: "text", text: content ?? "" }]) {
    const isImage = role === "user" && /^data:image\//.test(part?.image_url?.url);
    check(
      isImage || typeof part?.text === "string",
      `${name} has a part that is neither text nor a user's image in a data: URL`,
    );
    if (isImage) images.push(part.image_url.url);
    else texts.push(part.text);
  }
  return { role, content: texts.join("\n"), images, reasoning_content: thought ?? "" };
}

function readFile(text) {
  const { format, version, title, model, messages } = JSON.parse(text) ?? {};
  check(format === FORMAT, "it is not a conversation that ggtool saved");
  check(version === VERSION, `it has version ${version} of the format, and this ggtool reads version ${VERSION}`);
  check(Array.isArray(messages) && messages.length, "it has no messages");
  const [name, author] = [title, model].map((value) => (typeof value === "string" ? value.trim() : ""));
  return [
    name,
    messages
      .map(readMessage)
      .map((message) => (message.role === "assistant" ? { ...message, model: author } : message)),
  ];
}

// Resolves to the new conversation's id.
export async function importConversation(file) {
  try {
    const [id, [title, messages]] = [newId(), readFile(await file.text())];
    await addConversation(
      id,
      title,
      messages.map((message) => ({ ...message, images: message.images.map(keepImage) })),
    );
    return id;
  } catch (error) {
    throw new Error(
      `${file.name} cannot be imported: ${error instanceof SyntaxError ? "it is not JSON" : error.message}.`,
    );
  }
}
