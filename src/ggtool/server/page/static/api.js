// Calls to the server. Every address is relative, so that the page works under a prefix.

import { tab } from "./storage/store.js";

export const [UNREACHABLE, SILENT] = [0, -1]; // codes for no answer at all
export let key = tab.get("key") ?? "";

// With the fields of the server's `error` object, whose `code` is the HTTP status.
export class Refusal extends Error {
  constructor(fields) {
    super();
    Object.assign(this, fields);
  }
}

export function useKey(text) {
  key = text;
  tab.set("key", key);
}

function unreachable(error) {
  throw error.name === "AbortError"
    ? error
    : new Refusal({ code: error.name === "TimeoutError" ? SILENT : UNREACHABLE });
}

async function call(path, options = {}) {
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key)); // a header holds bytes, not characters
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${keyBytes}` }) };
  const response = await fetch(path, { cache: "no-store", ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  const isFromProxy = !body?.error && response.status >= 502;
  throw new Refusal({
    code: isFromProxy ? UNREACHABLE : response.status,
    message: response.statusText,
    ...body?.error,
  });
}

export async function jsonOf(path, options) {
  return (await call(path, options)).json().catch(unreachable);
}

// The chunks of a streamed reply, up to its last.
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, timings_per_token: true, return_progress: true });
  const headers = { "Content-Type": "application/json" };
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new Refusal({ code: UNREACHABLE });
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error);
      yield chunk;
    }
  }
}
