// The lines around the box that say how things stand: what the model cannot do, how full its context is, and whether
// anything is unsaved.

import { byId, setText } from "../dom.js";
import { abilities, modelName, props } from "../models.js";
import { imagesIn } from "../storage/images.js";
import { failure, library } from "../storage/library.js";
import { attached } from "./attachments.js";
import { asksForThinking } from "./settings.js";

// Right after a switch it names all that the model lacks, and otherwise only what is being asked of it.
export function showLacks(path, hasSwitched) {
  const [{ sees, thinks }, lacks] = [abilities(), []];
  if (sees === false && imagesIn(path).length + attached.length) lacks.push("cannot see the images in this chat");
  else if (sees === false && hasSwitched) lacks.push("cannot see images");
  if (thinks === false && asksForThinking()) lacks.push("does not think, so the settings for that do nothing");
  else if (thinks === false && hasSwitched) lacks.push("does not think");
  setText(byId("lacks"), lacks.length ? `${modelName()} ${lacks.join(", and ")}.` : "");
}

// How much of a slot's KV cache the chat fills, in each tier.
export function showContext(timings) {
  if (!props) return setText(byId("tiers"), "");
  const used = timings ? timings.cache_n + timings.prompt_n + timings.predicted_n : 0;
  const slow = used - Math.floor(props.kv_vram_cells / props.total_slots);
  const filled = `Context: ${used.toLocaleString()} of ${props.default_generation_settings.n_ctx.toLocaleString()}`;
  setText(byId("tiers"), slow > 0 ? `${filled}, ${slow.toLocaleString()} in the slow tier` : filled);
}

function sentenceFor({ name }) {
  const loss = "so the latest changes are only in this tab.";
  if (name !== "QuotaExceededError") return `The browser refuses to store chats (${name}), ${loss}`;
  return `The browser’s storage is full, ${loss} All that was stored is safe. Delete a chat to make room.`;
}

library.addEventListener("saved", () => {
  setText(byId("unsaved"), failure ? sentenceFor(failure) : "");
  byId("unsaved").parentElement.hidden = !failure;
});
