// A conversation is a tree of messages, of which one branch is in view. A retry or an edit adds a sibling and replaces
// nothing, and so do two tabs that go on from the same place.

import { newId } from "./database.js";

export class Conversation extends EventTarget {
  run = null; // the reply that this tab is receiving
  #messages = new Map();
  #children = new Map(); // by the parent's id, which is null for a first message. The oldest comes first
  #shown; // the id of a message on the branch in view

  constructor(id, messages = [], shown = null) {
    super();
    [this.id, this.#shown] = [id, shown];
    this.merge(messages);
  }

  // The branch in view. After the chosen message it takes the newest, and so follows what other tabs add.
  get path() {
    const path = this.pathTo(this.#shown);
    for (let next; (next = this.#children.get(path.at(-1)?.id ?? null)?.at(-1));) path.push(next);
    return path;
  }

  pathTo(id) {
    const path = [];
    for (let message = this.#messages.get(id); message; message = this.#messages.get(message.parent))
      path.push(message);
    return path.reverse();
  }

  has(message) {
    return this.#messages.has(message.id);
  }

  versionsOf(message) {
    return this.#children.get(message.parent);
  }

  // Makes a message that follows the one with the id `parent`, without adding it.
  newMessage(parent, fields) {
    return { ...fields, chat: this.id, id: newId(), parent };
  }

  show(id) {
    this.#shown = id;
    this.dispatchEvent(new Event("change"));
  }

  // Adds messages, and updates those that it has.
  merge(messages) {
    for (const message of messages) {
      if (this.has(message)) {
        Object.assign(this.#messages.get(message.id), message);
        continue;
      }
      this.#messages.set(message.id, message);
      const versions = [...(this.versionsOf(message) ?? []), message];
      this.#children.set(
        message.parent,
        versions.sort((a, b) => parseInt(a.id) - parseInt(b.id)),
      );
    }
    this.dispatchEvent(new Event("change"));
  }

  // Takes back messages that were never stored.
  withdraw(messages) {
    for (const message of messages) {
      this.#messages.delete(message.id);
      this.#children.set(
        message.parent,
        this.versionsOf(message).filter((other) => other !== message),
      );
    }
  }
}
