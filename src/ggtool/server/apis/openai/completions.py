"""OpenAI's `/v1/completions`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from ggtool.engine.request import Done, Progress, Scores, Token
from ggtool.errors import RequestError
from ggtool.prompting.infill import infill_prompt
from ggtool.prompting.transcript import was_cut
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import MAX_CHOICES, TopCount, refuse_unsupported
from ggtool.server.apis.llama.completion import PromptBody
from ggtool.server.apis.openai.logprobs import ScoredPrompt, logprob_lists
from ggtool.server.apis.reply import Reply, Update
from ggtool.server.apis.wire import Json, openai_header, prompt_progress
from ggtool.text import image_marks


class TextCompletionBody(PromptBody):
    logprobs: TopCount | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def with_suffix_in_prompts(self, model: TextModel) -> Self:
        if not self.suffix:
            return self
        prefixes = self.prompt[: MAX_CHOICES + 1] if isinstance(self.prompt, list) else [self.prompt]
        if self.echo or not (prefixes and all(isinstance(prefix, str) for prefix in prefixes)):
            raise RequestError("suffix", "it needs a prompt of text, and cannot be combined with echo")
        return self.model_copy(update={"prompt": [infill_prompt(model, str(each), self.suffix) for each in prefixes]})


class TextCompletionReply(Reply):
    last_line = b"data: [DONE]\n\n"

    def __init__(self, body: TextCompletionBody, model: TextModel) -> None:
        refuse_unsupported(best_of=body.best_of not in (None, body.n or 1))
        body = body.with_suffix_in_prompts(model)
        self._wants_logprobs = body.logprobs is not None
        scores_prompt = bool(body.echo) and self._wants_logprobs
        requests = body.prepare(model, replace(body.request(model, body.logprobs or 0), scores_prompt=scores_prompt))
        super().__init__(model, body, requests)
        prompts = [each.request.prompt for each in requests]
        texts = [image_marks.decode(model.tokenizer, prompt) if body.echo else "" for prompt in prompts]
        scored = [ScoredPrompt.begin(model.tokenizer, prompt) if scores_prompt else None for prompt in prompts]
        self._echoes, self._scored = self.for_each_choice(texts), self.for_each_choice(scored)
        self._n_characters = 0  # of this choice so far
        self._header = openai_header("cmpl-", model.alias) | {"object": "text_completion"}

    def _choice(self, index: int, tokens: Sequence[Token], done: Done | None, with_echo: bool = True) -> Json:
        echo, scored = (self._echoes[index], self._scored[index]) if with_echo else ("", None)
        offset = len(echo) if with_echo else self._n_characters
        return {
            "index": index,
            "text": echo + "".join(token.text for token in tokens),
            "logprobs": logprob_lists(scored, tokens, offset) if self._wants_logprobs and (scored or tokens) else None,
            "finish_reason": done and ("length" if was_cut(done) else "stop"),
        }

    def _totals(self) -> Json:
        return {"usage": self.openai_usage(), "timings": self.timings.report()}

    def whole(self) -> Json:
        choices = map(self._choice, range(len(self.requests)), self.tokens, self.dones)
        return self._header | {"choices": list(choices)} | self._totals()

    def _chunk(self, tokens: Sequence[Token] = (), done: Done | None = None, with_echo: bool = False) -> Json:
        return self._header | {"choices": [self._choice(self.index, tokens, done, with_echo)]}

    def start(self) -> list[Json]:
        """Return the chunk that echoes the prompt, unless that still waits for its scores."""
        echo, scored = self._echoes[self.index], self._scored[self.index]
        self._n_characters = len(echo)
        return [self._chunk(with_echo=True)] if (scored.is_complete if scored else echo) else []

    def take(self, event: Update | Scores) -> list[Json]:
        if not isinstance(event, Scores):
            return super().take(event)
        scored = self._scored[self.index]
        assert scored is not None
        self._scored[self.index] = scored.with_scores(event)
        return self.start()

    def chunks(self, event: Update) -> Iterator[Json]:
        if isinstance(event, Progress):
            yield self._chunk() | prompt_progress(event)
        elif isinstance(event, Token):
            yield self._chunk([event])
            self._n_characters += len(event.text)
        elif not self.is_complete:
            yield self._chunk(done=event)
        elif self.wants_usage:
            yield self._chunk(done=event)
            yield self._header | {"choices": []} | self._totals()
        else:
            yield self._chunk(done=event) | self._totals()
