// A reply on the page: its thought, its answer, and the buttons and figures under it.

import { button, copyButton, element, setText } from "../dom.js";
import { MarkdownView } from "./markdown.js";

function factsOf({ model, timings, leftOut }) {
  const { cache_n: reused, prompt_n: read, draft_n: drafted, draft_n_accepted: accepted } = timings ?? {};
  const speed = timings?.predicted_per_second;
  const facts = [
    model,
    speed && `${speed.toFixed(1)} tok/s`,
    drafted && `${Math.round((100 * accepted) / drafted)}% of drafts accepted`,
    timings && `${reused.toLocaleString()} of ${(reused + read).toLocaleString()} prompt tokens reused`,
    leftOut && "the start of the chat left out",
  ];
  return facts.filter(Boolean).join(" · ");
}

export class ReplyView {
  answer = new MarkdownView();
  #thought = element("div", "thought");
  #summary = element("summary");
  #fold = element("details", "", this.#summary, this.#thought);
  #status = element("div", "status");
  #note = element("div", "note");
  #figures = element("span", "facts");
  #nThought = 0; // characters that are shown. A reply only ever grows
  #nAnswer = 0;
  #reply;

  constructor(reply, versions, { retry }) {
    this.#reply = reply;
    const buttons = [versions, copyButton(() => reply.content), button("Retry", () => retry(reply), "retry quiet")];
    const actions = element("div", "actions", ...buttons, this.#figures);
    this.node = element("article", "assistant", this.#fold, this.answer.node, this.#status, this.#note, actions);
  }

  // `run` is given while this tab is receiving the reply.
  update(run) {
    const { reasoning_content: thought = "", content, note = "" } = this.#reply;
    const [moreThought, moreAnswer] = [thought.slice(this.#nThought), content.slice(this.#nAnswer)];
    if (moreThought) this.#thought.append(moreThought);
    if (moreAnswer) this.answer.append(moreAnswer);
    this.#nThought += moreThought.length;
    this.#nAnswer += moreAnswer.length;
    this.#fold.hidden = !thought;
    setText(this.#summary, run && !content ? "Thinking…" : "Reasoning");
    setText(this.#status, run?.status ?? "");
    setText(this.#note, run ? "" : note);
    setText(this.#figures, run && !run.isAnswered ? "" : factsOf(this.#reply));
    this.node.ariaBusy = Boolean(run);
    if (!run) this.answer.finish();
  }
}
