// Goes on with a conversation that has outgrown the model's context, by leaving its start out of the prompt.
//
// `leftOut` is `{count, tail, context}`: the first `count` messages are not sent, and if there is a `tail`, only that
// many characters from the end of the next two. It holds for models whose context has at most `context` tokens.

const IMAGE_SIZE = 2000; // in characters, which stand in for tokens here
const MARKS_SIZE = 20; // of a message's role and end
const LEAST_TAIL = 40;

const sum = (messages) =>
  messages.reduce((total, { content, reasoning_content: thought = "", images = [] }) => {
    return total + MARKS_SIZE + content.length + thought.length + IMAGE_SIZE * images.length;
  }, 0);

function endOf({ role, content }, tail) {
  const characters = [...content];
  return { role, content: characters.length > tail ? `…${characters.slice(-tail).join("")}` : content };
}

// The messages to send. The system prompt and the question at the end always are.
export function withoutStart(messages, { count = 0, tail } = {}) {
  const system = messages.filter(({ role }) => role === "system");
  const history = messages.slice(system.length + count, -1);
  return [
    ...system,
    ...history.map((message, index) => (tail && index < 2 ? endOf(message, tail) : message)),
    messages.at(-1),
  ];
}

// After the server's refusal of those messages, returns a `leftOut` under which the history takes about half of the
// room that there is. Returns null if the question is too long by itself.
export function leaveOutMore(messages, leftOut, { n_prompt_tokens: needed, n_ctx: context }) {
  const sent = withoutStart(messages, leftOut);
  const fixed = withoutStart(messages, { count: messages.length });
  const budget = ((sum(sent) * context) / needed - sum(fixed)) / 2;
  if (sent.length === fixed.length || budget <= 0) return null;
  const history = messages.slice(fixed.length - 1, -1);
  const count = history.findIndex(({ role }, index) => role === "user" && sum(history.slice(index)) <= budget);
  if (count >= 0) return { count, context };
  const [last, tail] = [history.findLastIndex(({ role }) => role === "user"), Math.floor(budget / 2)];
  const canKeepEnds = tail >= LEAST_TAIL && last === history.length - 2 && last >= 0;
  return canKeepEnds ? { count: last, tail, context } : { count: history.length, context };
}
