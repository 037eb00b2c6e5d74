"""Reading request bodies, and the fields that every generating route shares."""

import math
from dataclasses import fields, replace
from typing import Annotated, Any, Literal, TypeVar

from annotated_types import Interval, MaxLen
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest

from ggtool.engine.request import Request
from ggtool.engine.settings import Count, Penalty, Probability, RepeatPenalty, Sampling, Seed, Temperature, TopK
from ggtool.errors import RequestError
from ggtool.models.chooser import MAX_TOP
from ggtool.workflows.loaded_model import LoadedModel

MAX_BODY_BYTES = 32 << 20
TopCount = Annotated[int, Interval(ge=0, le=MAX_TOP)]
_Bias = Annotated[float, Interval(ge=-1e30, le=1e30)] | Literal[False]  # false bans the token
_Stop = Annotated[str, MaxLen(1024)]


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
    return RequestError(".".join(path) or "body", problem["msg"])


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
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _request_error(error) from None


def refuse_unsupported(**asked: object) -> None:
    """For fields that would change the reply, and so cannot be ignored."""
    for name, value in asked.items():
        if value:
            raise RequestError(name, "this server does not support it")


class GenerationBody(Body):
    stream: bool | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: RepeatPenalty | None = None
    repeat_last_n: Count | None = None
    logit_bias: dict[str, _Bias] | list[tuple[int | str, _Bias]] | None = None
    ignore_eos: bool | None = None
    stop: _Stop | Annotated[list[_Stop], MaxLen(256)] | None = None
    cache_prompt: bool | None = None
    max_tokens: Count | None = None
    n_predict: Count | None = None
    n: Annotated[int, Interval(ge=1, le=1)] | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None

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
        refuse_unsupported(grammar=self.grammar, json_schema=self.json_schema is not None)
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
        )
