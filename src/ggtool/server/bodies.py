"""Reading request bodies, and the fields that every generating route shares."""

import math
from dataclasses import fields, replace
from typing import Annotated, Any, Literal, TypeVar

from annotated_types import Interval, MaxLen
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest

from ggtool.chat.turn import notice
from ggtool.engine.request import Request
from ggtool.engine.settings import Count, Penalty, Probability, RepeatPenalty, Sampling, Seed, Temperature, TopK
from ggtool.errors import RequestError
from ggtool.models.chooser import MAX_TOP
from ggtool.prepare.loaded_model import LoadedModel
from ggtool.server.wire import Json
from ggtool.text.grammars.grammar import Grammar

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 200  # where pydantic's parser stops
TopCount = Annotated[int, Interval(ge=0, le=MAX_TOP)]
_Bias = Annotated[float, Interval(ge=-1e30, le=1e30)] | Literal[False]  # false bans the token
_Stop = Annotated[str, MaxLen(1024)]
Stops = Annotated[list[_Stop], MaxLen(256)]
T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # a million complaints would take long to make


class Body(BaseModel):
    """Unknown fields are ignored, but a known one must have the right JSON type. Null means absent."""

    model_config = ConfigDict(strict=True)


B = TypeVar("B", bound=Body)


def _request_error(error: ValidationError) -> RequestError:
    # Of the complaints from each branch of a union, the deepest is about the branch that was meant.
    problems = error.errors(include_input=False, include_url=False)
    problem = max((p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]), key=lambda p: len(p["loc"]))
    branches = ("str", "int", "float", "bool")
    path = [
        str(part) for part in problem["loc"] if isinstance(part, int) or (part.isidentifier() and part not in branches)
    ]
    is_too_deep = "recursion limit" in problem["msg"]
    return RequestError(".".join(path) or "body", f"it nests over {MAX_DEPTH} deep" if is_too_deep else problem["msg"])


async def read_body(http: HttpRequest, kind: type[B]) -> B:
    too_large = HTTPException(413, f"body: it is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    try:
        return await run_in_threadpool(kind.model_validate_json, data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _request_error(error) from None


def refuse_unsupported(**asked: object) -> None:
    """For fields that would change the reply, and so cannot be ignored."""
    for name, value in asked.items():
        if value:
            raise RequestError(name, "this server does not support it")


def needed(value: T | None, field: str) -> T:
    if value is None:
        raise RequestError(field, "Field required")
    return value


def schema_grammar(field: str, schema: Json, is_strict: bool | None = False) -> Grammar:
    grammar = Grammar.of_schema(field, schema)
    for problem in grammar.check(bool(is_strict)):
        notice(f"{field}: part of it is not enforced: {problem}")
    return grammar


class StreamOptions(Body):
    include_usage: bool | None = None


# llama-server's other samplers, and the value that turns each off. Front ends send them whatever the server.
_OTHER_SAMPLERS = {"mirostat": 0, "typical_p": 1, "dry_multiplier": 0, "xtc_probability": 0, "dynatemp_range": 0}


class GenerationBody(Body):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_progress: bool | None = None
    timings_per_token: bool | None = None
    id_slot: Count | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: RepeatPenalty | None = None
    repeat_last_n: Count | None = None
    logit_bias: dict[str, _Bias] | Many[tuple[int | str, _Bias]] | None = None
    ignore_eos: bool | None = None
    stop: _Stop | Stops | None = None
    cache_prompt: bool | None = None
    max_tokens: Count | None = None
    n_predict: Count | None = None
    n: Annotated[int, Interval(ge=1, le=1)] | None = None
    grammar: str | None = None
    json_schema: Json | None = None
    mirostat: Any = None
    typical_p: Any = None
    dry_multiplier: Any = None
    xtc_probability: Any = None
    dynatemp_range: Any = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def answer_grammar(self, own: Grammar | None = None) -> Grammar | None:
        """`own` is from the API's own field for it."""
        grammars = [own] if own else []
        if self.grammar:
            grammars.append(Grammar.of_gbnf("grammar", self.grammar))
            grammars[-1].check(is_strict=False)
        if self.json_schema is not None:
            grammars.append(schema_grammar("json_schema", self.json_schema))
        if len(grammars) > 1:
            raise RequestError(grammars[1].field, f"it cannot be combined with {grammars[0].field}")
        return grammars[0] if grammars else None

    def _biases(self, model: LoadedModel) -> dict[int, float]:
        """A key is a token id, or text whose every token gets the bias."""
        given, biases = self.logit_bias or [], {}
        for key, bias in given.items() if isinstance(given, dict) else given:
            is_id = isinstance(key, int) or (
                isinstance(given, dict) and key.removeprefix("-").isdecimal() and len(key) < 20
            )
            for token in [int(key)] if is_id else model.engine.tokenizer.encode(str(key)):
                biases[token] = -math.inf if bias is False else bias
        return biases

    def request(self, model: LoadedModel, prompt: list[int], n_probs: int, max_tokens: int | None = None) -> Request:
        for name, off in _OTHER_SAMPLERS.items():
            if getattr(self, name) not in (None, off):
                notice(f"{name}: this server has no such sampler, and ignores it")
        given: dict[str, Any] = {option.name: getattr(self, option.name) for option in fields(Sampling)} | {
            "logit_bias": self._biases(model)
        }
        limits = (max_tokens, self.n_predict, self.max_tokens)
        return Request(
            prompt,
            replace(model.sampling, **{name: value for name, value in given.items() if value is not None}),
            next((limit for limit in limits if limit is not None and limit >= 0), model.max_tokens),
            [self.stop] if isinstance(self.stop, str) else self.stop or (),
            n_probs,
            self.cache_prompt is not False,
            report_progress=bool(self.return_progress and self.stream),
            slot=None if self.id_slot is None or self.id_slot < 0 else self.id_slot % model.engine.capacity.n_slots,
        )
