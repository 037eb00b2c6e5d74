// Shows Markdown as it grows. New text appears at once as it is, and the server's rendering then replaces it.
// Only the blocks that can still change are sent again, and less often as they lengthen, so the work has a fixed rate.

import { jsonOf } from "../api.js";
import { arrange, copyButton, element } from "../dom.js";
import { isPassing } from "./problems.js";

const LEAST_PAUSE_MS = 250;
const CHARACTERS_PER_MS = 10;
const PIECE = /^.{0,16000}/su; // of new text in one call. It never ends inside a character
const stalled = new Set(); // views that wait for the server to come back

// The only place where a string becomes markup. The server has escaped all that the model wrote.
function nodesOf(html) {
  const template = Object.assign(element("template"), { innerHTML: html });
  const nodes = document.adoptNode(template.content);
  for (const link of nodes.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noreferrer", title: `${link.title} ${link.href}`.trim() });
  }
  for (const block of nodes.querySelectorAll("pre, table")) {
    const frame = element("div", block.matches("pre") ? "code" : "table");
    block.replaceWith(frame);
    if (block.matches("pre")) {
      const copy = copyButton(() => frame.lastChild.textContent.replace(/\n$/, ""));
      frame.append(element("div", "", element("span", "", block.dataset.label ?? ""), copy));
    }
    frame.append(block);
  }
  return [...nodes.children];
}

// Returns `old` made like `fresh`, if they are of one kind. A node that was replaced would lose the click or the
// selection that is under way in it.
function patched(old, fresh) {
  if (old?.nodeName !== fresh.nodeName) return fresh;
  if (old instanceof Text) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return old;
  }
  if (!old.cloneNode().isEqualNode(fresh.cloneNode())) return fresh;
  if (!old.matches("button"))
    arrange(
      old,
      [...fresh.childNodes].map((child, index) => patched(old.childNodes[index], child)),
    );
  return old;
}

export class MarkdownView {
  node = element("div", "answer");
  #settled = []; // the blocks that no further text can change
  #rest = ""; // the Markdown of `#open`
  #open = []; // the last blocks, which may still change
  #fresh = ""; // the text after those, which `#raw` shows
  #raw = this.node.appendChild(element("span", "raw"));
  #isWanted = false;
  #isBusy = false;
  #isComplete = false;
  #endPause = () => {};

  append(text) {
    this.#fresh += text;
    this.#raw.append(text);
    this.#catchUp();
  }

  // Until this is called the text stays plain, so that a long conversation opens at once.
  startRendering() {
    this.#isWanted = true;
    this.#catchUp();
  }

  finish() {
    this.#isComplete = true;
    this.#endPause();
  }

  static resumeStalled() {
    for (const view of [...stalled]) view.#catchUp();
  }

  async #catchUp() {
    if (this.#isBusy || !this.#isWanted) return;
    this.#isBusy = true;
    stalled.delete(this);
    try {
      while (this.#fresh) {
        const [piece] = this.#fresh.match(PIECE);
        const rendered = await jsonOf("markdown", { method: "POST", body: this.#rest + piece });
        this.#fresh = this.#fresh.slice(piece.length);
        this.#show(rendered);
        if (!this.#isComplete) await this.#pause();
      }
    } catch (error) {
      if (!isPassing(error)) return; // past the server's limits: it stays busy, and so the remainder stays plain
      stalled.add(this);
    }
    this.#isBusy = false;
  }

  #pause() {
    return new Promise((resolve) => {
      this.#endPause = resolve;
      setTimeout(resolve, Math.max(LEAST_PAUSE_MS, this.#rest.length / CHARACTERS_PER_MS));
    });
  }

  #show({ settled, open, rest }) {
    this.#raw.remove();
    const newlySettled = nodesOf(settled);
    const blocks = [...newlySettled, ...nodesOf(open)].map((block, index) => patched(this.#open[index], block));
    this.#settled.push(...blocks.splice(0, newlySettled.length));
    [this.#open, this.#rest] = [blocks, rest];
    arrange(this.node, [...this.#settled, ...this.#open]);
    this.#placeRaw();
  }

  // Where the last line was broken off, so that the text does not jump when it is rendered.
  #placeRaw() {
    const last = this.#open.at(-1);
    const holders = "p, li, h1, h2, h3, h4, h5, h6, td:not(:empty), pre code";
    const holder = last?.matches(holders) ? last : [...(last?.querySelectorAll(holders) ?? [])].at(-1);
    const gap = this.#rest.slice(this.#rest.trimEnd().length); // which only code keeps
    const continues = holder && (holder.matches("code") || !gap.includes("\n"));
    const space = continues && !holder.matches("code") ? gap : "";
    this.#raw.replaceChildren(space + this.#fresh);
    (continues ? holder : this.node).append(this.#raw);
  }
}
