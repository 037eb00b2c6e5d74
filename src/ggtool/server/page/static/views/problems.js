// What went wrong, as a plain sentence with what to do.

import { key, SILENT, UNREACHABLE } from "../api.js";
import { byId, setText } from "../dom.js";

const isLoading = (error) => error.code === 503 && /not loaded/.test(error.message);
const isStopping = (error) => error.code === 503 && /shutting down/.test(error.message);
export const BLIND =
  "This model cannot see images. Start the server with --vision or --mmproj FILE, or send text alone.";
let shown = null;

function aboutKey() {
  if (!key) return "This server needs its API key. Enter it below.";
  if (/["'‘’“”„«»]/.test(key)) return "That key has a quotation mark in it, and is not right. Paste the key alone.";
  if (/[^!-~]/.test(key))
    return "That key has a space or an unusual character in it, and is not right. Paste the key alone.";
  return "That key is not right. Enter the one that the server was started with.";
}

function aboutContext({ n_prompt_tokens: needed, n_ctx: room, leftOut }) {
  const sizes = `${needed.toLocaleString()} tokens, and the model holds ${room.toLocaleString()}`;
  if (!leftOut) return `This message is too long: it makes a prompt of ${sizes}. Shorten it, or any system prompt.`;
  const wayOn = "To go on, leave its start out of what the model reads. All of it stays on the page.";
  return `The context is full: this chat has ${sizes}. ${wayOn}`;
}

function sentenceFor(error) {
  const reason = error.message.replace(/\.?$/, ".");
  if (error.code === 401) return aboutKey();
  if (error.code === UNREACHABLE || isStopping(error)) {
    return "The server has stopped, or cannot be reached. Start it again, and this page will reconnect.";
  }
  if (error.code === SILENT) return "The server does not answer. It may be stuck. This page will keep trying.";
  if (isLoading(error)) return "The server is still loading its model. Wait until this notice goes.";
  if (error.type === "exceed_context_size_error") return aboutContext(error);
  if (error.code === 400 && /reads only text/.test(reason)) return BLIND;
  if (error.code === 413) return "This chat is too large to send. Send less, or start a new chat.";
  if (error.code === 404) return "The server no longer has that model. Choose another, and send again.";
  if (error.code === 503 && /could not be loaded/.test(reason)) return reason;
  if (error.code === 503) return `The server cannot answer just now: ${reason} Try again in a moment.`;
  if (error.code === 400) return `The server refused this: ${reason} Check your message and the settings.`;
  if (error.code) return `The server failed: ${reason} Its log may say more.`;
  return error.message;
}

// Whether it is over as soon as the server answers again.
export const isPassing = (error) =>
  [UNREACHABLE, SILENT, 401].includes(error.code) || isLoading(error) || isStopping(error);

// `buttons` offer ways out of it.
export function showProblem(error, buttons = []) {
  shown = error;
  setText(byId("problem"), error ? sentenceFor(error) : "");
  byId("ways-out").replaceChildren(...buttons);
  byId("problem").parentElement.hidden = !error;
  const form = byId("unlock");
  form.hidden = error?.code !== 401;
  if (!form.hidden) byId("key").select();
}

export function serverAnswered() {
  if (shown && isPassing(shown)) showProblem(null);
}

export const needsKey = () => shown?.code === 401;

// Its buttons were about the conversation that was in view.
export function withdrawOffer() {
  if (byId("ways-out").hasChildNodes()) showProblem(null);
}
