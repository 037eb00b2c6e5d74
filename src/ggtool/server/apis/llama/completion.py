"""llama-server's `/completion`."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

from annotated_types import MaxLen

from ggtool.engine.request import Done, Progress, Request, Token, check_tokens
from ggtool.engine.settings import Sampling
from ggtool.errors import RequestError
from ggtool.models.chooser import MAX_TOP
from ggtool.prompting.images import SentImage, picture_of
from ggtool.prompting.prepared import PreparedRequest
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import MAX_CHOICES, OTHER_SAMPLERS, GenerationBody, ImageList, Many, TopCount
from ggtool.server.apis.reply import Reply, Update
from ggtool.server.apis.wire import Json, encoded, logprob_entry, prompt_progress
from ggtool.text import image_marks
from ggtool.text.grammars.constraint import AnswerRule


class _PromptObject(ImageList):
    prompt_string: str


def _with_images(model: TextModel, request: Request, text: str, files: Sequence[SentImage]) -> Request:
    first, *others = text.split(image_marks.MEDIA_MARKER)
    pictures = [picture_of(model, f"multimodal_data.{index}", file.reading) for index, file in enumerate(files)]
    if len(others) != len(files):
        problem = f"it has {len(others)} of {image_marks.MEDIA_MARKER} for {len(files)} images"
        raise RequestError("prompt_string", problem)
    model.check_prompt_text(text)
    model.check_huge_prompt(pictures)
    marked = first + "".join(image_marks.mark(index) + piece for index, piece in enumerate(others))
    model.room_after(len(tokens := image_marks.encode(model.tokenizer, marked, pictures)))
    return replace(request, prompt=tokens, images=pictures)


def with_prompt(model: TextModel, request: Request, prompt: str | int | _PromptObject | Sequence[object]) -> Request:
    if isinstance(prompt, _PromptObject):
        if prompt.sent_images:
            return _with_images(model, request, prompt.prompt_string, prompt.sent_images)
        prompt = prompt.prompt_string
    parts = [prompt] if isinstance(prompt, str | int) else prompt
    model.check_prompt_text("".join(part for part in parts if isinstance(part, str)))
    tokens: list[int] = []
    for index, part in enumerate(parts):
        if not isinstance(part, int | str):
            raise RequestError("prompt", "a list with token ids is one prompt, and holds only ids and text")
        tokens += model.tokenizer.encode(part, add_bos=index == 0) if isinstance(part, str) else [part]
    model.room_after(len(tokens))
    check_tokens("prompt", tokens, model.n_vocab)
    return replace(request, prompt=tokens)


class PromptBody(GenerationBody):
    prompt: str | _PromptObject | Many[int | str | Many[int | str] | _PromptObject]

    def prepare(self, model: TextModel, request: Request) -> list[PreparedRequest]:
        """Make a request for each prompt. No template applies, and a grammar holds from the first token."""
        given = self.prompt
        prompts: Sequence[Any] = [given]
        if isinstance(given, list) and given and not any(isinstance(part, int) for part in given):
            prompts = given[: MAX_CHOICES + 1]
        requests = [with_prompt(model, request, prompt) for prompt in prompts]
        answer = AnswerRule(self.answer_grammar(model))
        return [PreparedRequest(each, None, answer) for each in requests]


class CompletionBody(PromptBody):
    n_probs: TopCount | None = None
    post_sampling_probs: bool | None = None
    return_tokens: bool | None = None
    response_fields: Annotated[Many[Annotated[str, MaxLen(256)]], MaxLen(256)] | None = None
    n_indent: int | None = None
    t_max_predict_ms: float | None = None


def generation_settings(sampling: Sampling, max_tokens: int, end_ids: Collection[int]) -> Json:
    biases: list[Json] = [
        {"token": token, "bias": bias if math.isfinite(bias) else False} for token, bias in sampling.logit_bias.items()
    ]
    biases += [{"token": token, "bias": None} for token in sorted(end_ids) if sampling.ignore_eos]
    limits = {"n_predict": max_tokens, "max_tokens": max_tokens}
    return OTHER_SAMPLERS | {"adaptive_decay": 0.9} | vars(sampling) | {"logit_bias": biases} | limits


def _select(reply: Json, paths: list[str]) -> Json:
    """Pick the fields that exist among `paths`, where `outer/inner` names a nested one."""
    selected = {}
    for path in paths:
        value: Any = reply
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


class CompletionReply(Reply):
    def __init__(self, body: CompletionBody, model: TextModel, is_prompt_cut: bool = False) -> None:
        n_probs, is_sampled = body.n_probs or 0, bool(body.n_probs and body.post_sampling_probs)
        request = replace(body.request(model, MAX_TOP if is_sampled else n_probs), n_sampled_probs=n_probs * is_sampled)
        request = replace(request, min_indent=body.n_indent or 0, max_seconds=(body.t_max_predict_ms or 0) / 1000)
        requests = body.prepare(model, request)
        super().__init__(model, body, requests)
        texts = (image_marks.decode(model.tokenizer, prepared.request.prompt) for prepared in requests)
        self._prompts = self.for_each_choice(map(encoded, texts))
        settings = generation_settings(request.sampling, request.max_tokens, model.tokenizer.end_ids)
        own = {"stop": request.stop, "n_probs": n_probs, "post_sampling_probs": is_sampled}
        own |= body.model_dump(include={"n_indent", "t_max_predict_ms"}, exclude_none=True)
        self._settings = settings | own | {"logit_bias": encoded(settings["logit_bias"])}
        self._alias, self._fields, self._returns_tokens = model.alias, body.response_fields, bool(body.return_tokens)
        self._n_sent, self._is_prompt_cut = 0, is_prompt_cut
        self._with_new_line: set[int] = set()

    def _content(self, index: int, tokens: Sequence[Token], with_ids: bool) -> Json:
        content = {
            "index": index,
            "content": "".join(token.text for token in tokens),
            "tokens": [token.id for token in tokens] if with_ids else [],
            "tokens_evaluated": len(self.requests[index].request.prompt),
        }
        if self._settings["n_probs"] and tokens:
            key = "prob" if self._settings["post_sampling_probs"] else "logprob"
            content["completion_probabilities"] = [logprob_entry(token, key) for token in tokens]
        return content

    def _result(self, index: int) -> Json:
        done = self.dones[index]
        reply = self._content(index, self.tokens[index], self._returns_tokens) | {
            "model": self._alias,
            "prompt": self._prompts[index],
            "has_new_line": index in self._with_new_line,
            "stop": True,
            "stop_type": "limit" if done.reason == "context" else done.reason,
            "stopping_word": done.stop_word or "",
            "truncated": done.reason == "context" or self._is_prompt_cut,
            "tokens_predicted": done.timings.n_predicted,
            "tokens_cached": done.timings.n_cached,
            "id_slot": done.slot,
            "generation_settings": self._settings | {"seed": done.seed},
            "timings": done.timings.report(),
        }
        return _select(reply, self._fields) if self._fields else reply

    def whole(self) -> Json | list[Json]:
        results = list(map(self._result, range(len(self.requests))))
        return results if len(results) > 1 else results[0]

    def chunks(self, event: Update) -> Iterator[Json]:
        if isinstance(event, Progress):
            yield self._content(self.index, [], True) | {"stop": False, "tokens_predicted": 0} | prompt_progress(event)
        elif isinstance(event, Done):
            self._n_sent = 0
            if self.is_stream:
                yield self._result(self.index)
        else:
            self._n_sent += 1
            if "\n" in event.text:
                self._with_new_line.add(self.index)
            yield self._content(self.index, [event], True) | {"stop": False, "tokens_predicted": self._n_sent}
