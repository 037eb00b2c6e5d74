// A user's message on the page, and the form in which it is mended.

import { button, copyButton, element, growToFit, submitOnEnter } from "../dom.js";
import { thumbnail } from "../storage/images.js";

export class QuestionView {
  #question;
  #reading;
  #edit;

  constructor(question, versions, { edit }) {
    const { content, images = [] } = question;
    const bubble = element("div", "user", element("div", "images", ...images.map(thumbnail)), content);
    const buttons = [versions, copyButton(() => content), button("Edit", () => this.#openEditor(), "edit quiet")];
    [this.#question, this.#edit, this.#reading] = [question, edit, [bubble, element("div", "actions", ...buttons)]];
    this.node = element("article", "question", ...this.#reading);
  }

  // It stays open until the new version has a reply, so that a refusal loses none of the text.
  #openEditor() {
    const box = Object.assign(element("textarea"), { value: this.#question.content, ariaLabel: "Your message" });
    const close = () => this.node.replaceChildren(...this.#reading);
    const cancel = () => {
      close();
      this.node.querySelector(".edit").focus();
    };
    const buttons = element("div", "buttons", button("Cancel", cancel), element("button", "primary", "Send"));
    const form = element("form", "editor", box, buttons);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (box.value.trim() || this.#question.images?.length) this.#edit(this.#question, box.value, close);
    });
    submitOnEnter(box);
    this.node.replaceChildren(form);
    growToFit(box);
    box.focus();
  }
}
