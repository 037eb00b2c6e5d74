// The branch of a conversation that is in view.

import { arrange, button, byId, element, followEnd, setText } from "../dom.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";

const [scroller, log] = [byId("scroller"), byId("log")];

// The "‹ 2 / 3 ›" of a message that has been retried or edited.
class Versions {
  #label = element("span");
  #neighbours = [];
  #buttons;

  constructor(choose) {
    const step = (sign, ariaLabel, side) => {
      const onClick = () => this.#neighbours[side] && choose(this.#neighbours[side], side);
      return Object.assign(button(sign, onClick, "quiet"), { ariaLabel });
    };
    this.#buttons = [step("‹", "Earlier version", 0), step("›", "Later version", 1)];
    this.node = element("span", "versions", this.#buttons[0], this.#label, this.#buttons[1]);
  }

  update(versions, index) {
    this.node.hidden = versions.length < 2;
    if (this.node.hidden) return;
    this.#neighbours = [versions[index - 1], versions[index + 1]];
    this.#buttons.forEach((each, side) => (each.ariaDisabled = !this.#neighbours[side]));
    setText(this.#label, `${index + 1} / ${versions.length}`);
  }

  focus(side) {
    this.#buttons[side].focus();
  }
}

// Only an imported conversation has a system message.
class SystemView {
  constructor({ content }) {
    const summary = element("summary", "", "This chat’s own system prompt, which replaces the one in Settings");
    this.node = element("article", "system", element("details", "", summary, element("div", "thought", content)));
  }
}

export class Transcript {
  follow = followEnd(scroller, log);
  #parts = new WeakMap(); // the view and the versions of each message, which last as long as it does
  #answers = new WeakMap(); // by the node of their reply
  #nearView = new IntersectionObserver((entries) => this.#render(entries), { root: scroller, rootMargin: "100%" });
  #actions;

  // `actions` are the functions `retry(reply)`, `edit(question, text, onAnswered)` and `choose(version)`.
  constructor(actions) {
    this.#actions = actions;
  }

  show(conversation) {
    const nodes = conversation.path.map((message) => {
      const [{ view, versions }, all] = [this.#partsOf(message), conversation.versionsOf(message)];
      view.update?.(conversation.run?.reply === message ? conversation.run : null);
      versions.update(all, all.indexOf(message));
      return view.node;
    });
    arrange(log, nodes);
    log.classList.toggle("running", Boolean(conversation.run));
  }

  showProgress(run) {
    this.#partsOf(run.reply).view.update(run);
  }

  scrollTo(message) {
    this.follow(false);
    this.#partsOf(message).view.node.scrollIntoView();
  }

  #partsOf(message) {
    if (!this.#parts.has(message)) {
      const versions = new Versions((version, side) => {
        this.follow(false);
        this.#actions.choose(version);
        this.#partsOf(version).versions.focus(side);
      });
      const View = { system: SystemView, user: QuestionView, assistant: ReplyView }[message.role];
      const view = new View(message, versions.node, this.#actions);
      if (view.answer) {
        this.#answers.set(view.node, view.answer);
        this.#nearView.observe(view.node);
      }
      this.#parts.set(message, { view, versions });
    }
    return this.#parts.get(message);
  }

  #render(entries) {
    for (const { target } of entries.filter(({ isIntersecting }) => isIntersecting).reverse()) {
      this.#nearView.unobserve(target);
      this.#answers.get(target).startRendering();
    }
  }
}
