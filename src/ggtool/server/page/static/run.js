// One reply, from its request to its end. It goes on while another conversation is in view.

import { streamChat } from "./api.js";
import { leaveOutMore, withoutStart } from "./context.js";
import { contextSize, lookAtModels, modelIsReady, modelName } from "./models.js";
import { save, summaries, titleFor } from "./storage/library.js";
import { asOpenAi, withSystem } from "./storage/transfer.js";

const TICK_MS = 1000; // between two saves of a growing reply
const PATIENCE_SECONDS = 3;
const WAITING = "Waiting for the server";
const UNFINISHED = "This reply is unfinished. It was interrupted, or another tab is still writing it.";

const count = (number) => number.toLocaleString();

function noteFor(reply, stopType) {
  if (stopType === "context") return "The context is full, so the reply ends here. Send a message for ways to go on.";
  if (stopType === "limit") return "The reply reached the limit of tokens.";
  return reply.content ? "" : "The model gave no answer.";
}

// It makes its conversation dispatch "progress" whenever the reply or the status changes.
export class Run {
  isAnswered = false; // once it is, the question and the reply are stored
  #controller = new AbortController();
  #step = WAITING; // which is empty while the model writes
  #heardAt = Date.now();
  #isSaved = true;
  #conversation;
  #added;

  // The question is new, unless this is a retry.
  constructor(conversation, question, leftOut) {
    if (contextSize() > leftOut?.context) leftOut = undefined;
    const fields = { role: "assistant", content: "", reasoning_content: "", note: UNFINISHED, leftOut };
    this.reply = conversation.newMessage(question.id, fields);
    this.#added = conversation.has(question) ? [this.reply] : [question, this.reply];
    this.#conversation = conversation;
  }

  get status() {
    const seconds = Math.floor((Date.now() - this.#heardAt) / 1000);
    return seconds >= PATIENCE_SECONDS ? `${this.#step || WAITING}… ${seconds} s` : this.#step && `${this.#step}…`;
  }

  stop() {
    this.#controller.abort();
  }

  // Resolves at the reply's end, or rejects with what went wrong. If the context is full, the error has a `leftOut`
  // that makes room. If nothing came, the conversation is as it was.
  async receive({ system, ...settings }, onAnswered) {
    const [conversation, ended] = [this.#conversation, new AbortController()];
    const before = conversation.path.at(-1)?.id;
    conversation.run = this;
    conversation.merge(this.#added);
    conversation.show(this.reply.id);
    const messages = withSystem(conversation.pathTo(this.reply.parent), system);
    const timer = setInterval(() => this.#tick(), TICK_MS);
    // A phone may discard a hidden page without another word.
    for (const type of ["pagehide", "visibilitychange"]) {
      addEventListener(type, () => this.#tick(), { signal: ended.signal });
    }
    try {
      for await (const chunk of await this.#request(messages, settings)) {
        this.#controller.signal.throwIfAborted(); // chunks that had arrived before it
        if (this.#take(chunk) && !this.isAnswered) this.#store(system).then(onAnswered);
        conversation.dispatchEvent(new Event("progress"));
      }
    } catch (error) {
      const isStopped = this.#controller.signal.aborted;
      this.reply.note = isStopped ? "Stopped." : "The reply was interrupted here.";
      if (error.n_ctx) error.leftOut = leaveOutMore(messages, this.reply.leftOut, error);
      if (!isStopped) throw error;
    } finally {
      clearInterval(timer);
      ended.abort();
      conversation.run = null;
      if (this.isAnswered) save(conversation.id, [this.reply]);
      else conversation.withdraw(this.#added);
      conversation.show(this.isAnswered ? this.reply.id : before);
    }
  }

  async #request(messages, settings) {
    const { signal } = this.#controller;
    const sent = await Promise.all(withoutStart(messages, this.reply.leftOut).map(asOpenAi));
    await lookAtModels(signal);
    if (!modelName()) throw new Error("The server has no models. Put one in its folder, and send again.");
    if (!modelIsReady()) this.#step = "Loading the model";
    this.reply.model = modelName();
    this.#tick();
    return streamChat({ ...settings, model: modelName(), messages: sent }, signal);
  }

  // Returns whether there is now a reply to keep.
  #take(chunk) {
    const [{ reply }, { timings, prompt_progress: progress }] = [this, chunk];
    const [{ delta, finish_reason: reason }] = chunk.choices;
    reply.reasoning_content += delta.reasoning_content ?? "";
    reply.content += delta.content ?? "";
    if (timings?.predicted_n) reply.timings = timings;
    if (reason) reply.note = noteFor(reply, chunk.stop_type);
    if (delta.role) this.#step = "Waiting in the queue"; // progress follows once the request has a slot
    if (progress) {
      const reuse = progress.cache ? `, ${count(progress.cache)} reused` : "";
      this.#step = `Reading the prompt: ${count(progress.processed)} of ${count(progress.total)} tokens${reuse}`;
    }
    if (reply.content || reply.reasoning_content) this.#step = "";
    [this.#heardAt, this.#isSaved] = [Date.now(), false];
    return Boolean(reason || !this.#step);
  }

  #store(system) {
    const { id, path } = this.#conversation;
    this.isAnswered = true;
    const title = summaries.has(id) ? {} : { title: titleFor(path) };
    return save(id, this.#added, { ...title, updated: Date.now(), shown: this.reply.id, system });
  }

  #tick() {
    if (this.isAnswered && !this.#isSaved) save(this.#conversation.id, [this.reply]);
    this.#isSaved = true;
    this.#conversation.dispatchEvent(new Event("progress"));
  }
}
