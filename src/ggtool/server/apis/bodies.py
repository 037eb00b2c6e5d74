"""Parses request bodies, and declares the fields that every generating route shares."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from annotated_types import Interval, MaxLen
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, create_model

from ggtool.engine.request import Request
from ggtool.engine.settings import Count, RepeatPenalty, Sampling
from ggtool.errors import RequestError
from ggtool.models.chooser import MAX_TOP
from ggtool.prompting.images import SentImage
from ggtool.prompting.prepared import answer_grammar
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.wire import Json
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.tools import without_lone_surrogates

MAX_DEPTH = 200  # where pydantic's parser stops
MAX_VALUES = 1 << 21
MAX_CONTAINERS = 1 << 18
MAX_CHOICES = 128
MAX_BIASES = 1 << 17
TopCount = Annotated[int, Interval(ge=0, le=MAX_TOP)]
_Bias = Annotated[float, Interval(ge=-1e30, le=1e30)] | bool  # false bans the token
_Stop = Annotated[str, MaxLen(1024)]
Stops = Annotated[list[_Stop], MaxLen(256)]
_COSTLY = {"grammar", "json_schema", "response_format", "output_format", "format", "tools"}
_COSTLY |= {"image_url", "source", "multimodal_data"}
T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # a million complaints would take long to make


class Body(BaseModel):
    """A JSON object of a request. Unknown fields are ignored, known ones are typed strictly, and null is absent."""

    model_config = ConfigDict(strict=True, defer_build=True)

    def _nested(self) -> list["Body"]:
        values = chain.from_iterable(
            value if isinstance(value, list) else [value] for value in vars(self).values() if value
        )
        return [each for each in values if isinstance(each, Body)]

    def images(self) -> Iterator[SentImage]:
        """Yield the images that it holds, at any depth."""
        for each in self._nested():
            yield from each.images()

    def is_costly(self, model: TextModel) -> bool:
        """Whether it holds a grammar or an image at any depth. A few bytes of either can take seconds."""
        given = {name for name, value in vars(self).items() if value not in (None, "", [])}
        return bool(given & _COSTLY) or any(each.is_costly(model) for each in self._nested())


B = TypeVar("B", bound=Body)


class ImageList(Body):
    """An object with a list of images, each as base64."""

    multimodal_data: Many[str] | None = None

    @cached_property
    def sent_images(self) -> list[SentImage]:
        addresses, self.multimodal_data = self.multimodal_data, None
        return list(map(SentImage, addresses or ()))

    def images(self) -> Iterator[SentImage]:
        return iter(self.sent_images)


def _request_error(error: ValidationError) -> RequestError:
    # Of the complaints from each branch of a union, the deepest that is not about the type is from the one meant.
    problems = error.errors(include_input=False, include_url=False)
    of_first_field = (each for each in problems if each["loc"][:1] == problems[0]["loc"][:1])
    problem = max(of_first_field, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    branches = ("str", "int", "float", "bool")
    path = [
        str(part) for part in problem["loc"] if isinstance(part, int) or (part.isidentifier() and part not in branches)
    ]
    if path and path[-1] in OTHER_SAMPLERS and problem["type"].endswith("_than_equal"):
        off = OTHER_SAMPLERS[path[-1]]
        return RequestError(".".join(path), f"this server does not support it; leave it out, or send {off}")
    is_too_deep = "recursion limit" in problem["msg"]
    message = f"it nests over {MAX_DEPTH} deep" if is_too_deep else problem["msg"].removeprefix("Value error, ")
    return RequestError(".".join(path) or "body", message)


def _whole_if_it_can_be(written: str) -> int | float:
    return int(number) if (number := float(written)).is_integer() and abs(number) <= 2**64 else number


def _check_size(data: bytes) -> None:
    """Refuse JSON with too many values, which would take seconds and gigabytes to parse."""
    if data.count(b",") < MAX_VALUES and data.count(b"{") + data.count(b"[") <= MAX_CONTAINERS:
        return  # with no copy, which for a body full of images would be large
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"', 4 * MAX_VALUES)[::2])  # a key and its value have four quotes
    if outside_strings.count(b",") >= MAX_VALUES:
        raise RequestError("body", f"it has more than the limit of {MAX_VALUES} values")
    if outside_strings.count(b"{") + outside_strings.count(b"[") > MAX_CONTAINERS:
        raise RequestError("body", f"it has more than the limit of {MAX_CONTAINERS} objects and arrays")


def parse_body(data: bytes, kind: type[B]) -> B:
    _check_size(data)
    data = data.removeprefix(b"\xef\xbb\xbf")
    data = without_lone_surrogates(data) if b"\\ud" in data or b"\\uD" in data else data
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        if not any(each["type"] == "int_type" and type(each["input"]) is float for each in error.errors()):
            raise _request_error(error) from None
    try:  # JSON has one kind of number, so 100.0 is a count
        return kind.model_validate_json(json.dumps(json.loads(data, parse_float=_whole_if_it_can_be)))
    except ValidationError as error:
        raise _request_error(error) from None


def refuse_unsupported(**asked: object) -> None:
    """Refuse fields that would change the reply, and so cannot be ignored."""
    for name, value in asked.items():
        if value:
            raise RequestError(name, "this server does not support it")


def needed(value: T | None, field: str) -> T:
    if value is None:
        raise RequestError(field, "Field required")
    return value


class StreamOptions(Body):
    include_usage: bool | None = None


_ZeroOrLess = Annotated[float | None, Interval(le=0)]


class _OtherSamplers(Body):
    """The samplers of llama-server that we lack. Front ends send them to any server, so values that are off pass."""

    mirostat: _ZeroOrLess = 0
    typical_p: Annotated[float | None, Interval(ge=1)] = 1
    xtc_probability: _ZeroOrLess = 0
    dynatemp_range: _ZeroOrLess = 0
    top_n_sigma: _ZeroOrLess = -1
    adaptive_target: _ZeroOrLess = -1
    min_keep: Annotated[float | None, Interval(le=1)] = 0
    n_indent: _ZeroOrLess = 0
    t_max_predict_ms: _ZeroOrLess = -1


OTHER_SAMPLERS = {name: field.default for name, field in _OtherSamplers.model_fields.items()}
# Ours in their order, and what leaving one out of `samplers` means.
_SAMPLERS: dict[str, Json] = {
    "penalties": {"repeat_last_n": 0},
    "dry": {"dry_multiplier": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}
_SAMPLER_LETTERS = dict(zip("edkpmt", _SAMPLERS, strict=True))


if TYPE_CHECKING:
    _SamplingBody = _OtherSamplers
else:
    _optional = {option.name: (option.type | None, None) for option in fields(Sampling)}
    _SamplingBody = create_model("_SamplingBody", __base__=_OtherSamplers, **_optional)


class GenerationBody(_SamplingBody):
    """The fields of every generating route. It inherits Sampling's, and widens those that have other spellings."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_progress: bool | None = None
    timings_per_token: bool | None = None
    id_slot: Count | None = None
    repeat_penalty: RepeatPenalty | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    dry_sequence_breakers: Stops | None = None
    samplers: str | Many[str] | None = None
    logit_bias: dict[str, _Bias] | Many[tuple[int | str, _Bias]] | None = None
    stop: _Stop | Stops | None = None
    cache_prompt: bool | None = None
    max_tokens: Count | None = None
    n_predict: Count | None = None
    n: Annotated[int, Interval(ge=1, le=MAX_CHOICES)] | None = Field(None, validation_alias=AliasChoices("n", "n_cmpl"))
    grammar: str | None = None
    json_schema: Json | None = None
    grammar_lazy: Any = None
    lora: Any = None

    def is_costly(self, model: TextModel) -> bool:
        return super().is_costly(model) or bool(model.settings.grammar) or model.settings.json_schema is not None

    def answer_grammar(self, model: TextModel, own: Grammar | None = None) -> Grammar | None:
        refuse_unsupported(grammar_lazy=self.grammar and self.grammar_lazy)
        return answer_grammar(model, self.grammar, self.json_schema, own)

    def _biases(self, model: TextModel) -> dict[int, float]:
        """Return the bias of each token. A key is a token id, or text whose every token gets the bias."""
        given, biases = self.logit_bias or [], dict(model.sampling.logit_bias)
        for key, bias in given.items() if isinstance(given, dict) else given:
            if bias is True:
                raise RequestError("logit_bias", "a bias is a number, or false to ban the token")
            is_id = isinstance(key, int) or (isinstance(given, dict) and re.fullmatch(r"-?[0-9]{1,19}", key))
            for token in [int(key)] if is_id else model.tokenizer.encode(str(key)):
                biases[token] = -math.inf if bias is False else bias
            if len(biases) > MAX_BIASES:
                raise RequestError("logit_bias", f"it names more than the limit of {MAX_BIASES} tokens")
        return biases

    def own_sampling(self) -> Json:
        """Return the fields of Sampling that the request decides, but for its biases."""
        given = {option.name: getattr(self, option.name) for option in fields(Sampling) if option.name != "logit_bias"}
        if self.samplers is not None:
            names = [_SAMPLER_LETTERS.get(name, name.replace("-", "_")) for name in self.samplers]
            names = [
                name for name in ("temperature" if name == "temp" else name for name in names) if name in _SAMPLERS
            ]
            if names != [name for name in _SAMPLERS if name in names]:
                raise RequestError("samplers", f"this server applies them in the order {', '.join(_SAMPLERS)}")
            for name in _SAMPLERS.keys() - set(names):
                given |= _SAMPLERS[name]
        return {name: value for name, value in given.items() if value is not None}

    def token_limit(self, model: TextModel, own: int | None = None) -> int:
        """Return the most tokens of a reply, or -1. `own` is from an API's own field."""
        limits = (own, self.n_predict, self.max_tokens)
        return next((limit for limit in limits if limit is not None and limit >= 0), model.max_tokens)

    def request(self, model: TextModel, n_probs: int, max_tokens: int | None = None) -> Request:
        """Make the engine's request, with no prompt yet."""
        refuse_unsupported(lora=self.lora)
        settings = model.settings
        return Request(
            [],
            replace(model.sampling, logit_bias=self._biases(model), **self.own_sampling()),
            self.token_limit(model, max_tokens),
            [self.stop] if isinstance(self.stop, str) else self.stop or settings.reverse_prompt or (),
            n_probs,
            settings.cache_prompt if self.cache_prompt is None else self.cache_prompt,
            report_progress=bool(self.return_progress and self.stream),
            slot=None if self.id_slot is None or self.id_slot < 0 else self.id_slot % model.n_slots,
        )
