"""A chat that remembers its turns."""

from collections.abc import Iterator

from ggtool.engine.request import Request, Token
from ggtool.text.chat_template import Message
from ggtool.text.reasoning import ThoughtSplitter
from ggtool.workflows.loaded_model import LoadedModel


class Conversation:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._messages: list[Message] = []

    def say(self, text: str) -> Iterator[tuple[str, str]]:
        """The reply, as pieces of thought and of answer."""
        model = self._model
        self._messages.append({"role": "user", "content": text})
        prompt = model.template.prompt(self._messages, {})
        splitter = ThoughtSplitter(prompt.starts_in_thought)
        reply = {"role": "assistant", "reasoning_content": "", "content": ""}
        self._messages.append(reply)
        for event in model.engine.generate(Request(prompt.tokens, model.sampling, model.max_tokens)):
            thought, answer = splitter.push(event.text) if isinstance(event, Token) else splitter.push("", is_last=True)
            reply["reasoning_content"] += thought
            reply["content"] += answer
            yield thought, answer
