"""Settings of replies and of the server."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Interval, MinLen
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import from_json

from ggtool.engine.settings import (
    Count,
    DryFactor,
    Penalty,
    Probability,
    RepeatPenalty,
    Sampling,
    Seed,
    Temperature,
    TopK,
)
from ggtool.recipe.setting import Size, Text, setting

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Seconds = Annotated[float, Interval(ge=-1, le=86400)]


def _json_object(value: object) -> object:
    return from_json(value) if isinstance(value, str) else value


def _comma_list(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def read_bias(written: str) -> tuple[int, float]:
    if not (found := re.fullmatch(r"(\d{1,9})([+-]\d{1,9}(?:\.\d*)?|-inf)", written.strip().lower())):
        raise ValueError(f"{written!r} is not a token id with a signed bias, such as 15043+1 or 15043-inf")
    return int(found[1]), float(found[2])


def _checked_bias(written: str) -> str:
    read_bias(written)
    return written


Repeated = Annotated[list[str], BeforeValidator(_listed)]
Biases = Annotated[list[Annotated[str, AfterValidator(_checked_bias)]], BeforeValidator(_listed)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_json_object)]
Efforts = Annotated[list[Effort], BeforeValidator(_comma_list)]
Texts = Annotated[list[Text], MinLen(1), BeforeValidator(_comma_list)]


@dataclass(frozen=True)
class ServerKeys:
    """Settings of sampling, chat and the server. A sampling key of None takes the model's value, or the default."""

    n_gpu_layers: Count | Literal["auto", "all"] = setting(
        "auto", "Runtime", "0 runs on the CPU. Otherwise a GPU takes every layer.", "-ngl", "--gpu-layers"
    )
    batch_size: Annotated[int, Interval(ge=1)] | None = setting(
        None, "Runtime", "An upper limit on --ubatch-size.", "-b"
    )
    fit: Literal["on", "off"] = setting(
        "on", "Runtime", "With `off`, --ctx-size defaults to the model's maximum.", "-fit"
    )
    cache_disk: Size = setting(0, "Runtime", "Also keep the prompt cache on disk, up to a size such as 20GiB.")

    n_predict: Count = setting(-1, "Sampling", "The most tokens in a reply. -1 is no limit.", "-n", "--predict")
    temp: Temperature | None = setting(
        None, "Sampling", f"Temperature. 0 is greedy. Default: the model's, or {Sampling.temperature}.", "--temperature"
    )
    top_k: TopK | None = setting(
        None, "Sampling", f"Keep the N likeliest tokens. 0 keeps all. Default: the model's, or {Sampling.top_k}."
    )
    top_p: Probability | None = setting(
        None,
        "Sampling",
        f"Keep the likeliest tokens, up to this total probability. Default: the model's, or {Sampling.top_p}.",
    )
    min_p: Probability | None = setting(
        None,
        "Sampling",
        f"Drop tokens less than N times as likely as the best. Default: the model's, or {Sampling.min_p}.",
    )
    seed: Seed | None = setting(None, "Sampling", "The random seed. Default: a new one for each request.", "-s")
    presence_penalty: Penalty | None = setting(None, "Sampling", "Subtract this from each recent token's logit.")
    frequency_penalty: Penalty | None = setting(None, "Sampling", "Subtract this for each recent use of a token.")
    repeat_penalty: RepeatPenalty | None = setting(None, "Sampling", "Divide each recent token's logit by this.")
    repeat_last_n: Count | None = setting(
        None,
        "Sampling",
        f"How many tokens count as recent, prompt included. -1 is all. Default: {Sampling.repeat_last_n}.",
    )
    dry_multiplier: DryFactor | None = setting(
        None, "Sampling", "DRY: a token that would extend a repeat of n tokens loses multiplier × base^(n - allowed)."
    )
    dry_base: DryFactor | None = setting(None, "Sampling", f"That base. Default: {Sampling.dry_base}.")
    dry_allowed_length: Count | None = setting(
        None, "Sampling", f"That allowed length. Default: {Sampling.dry_allowed_length}."
    )
    dry_penalty_last_n: Count | None = setting(
        None, "Sampling", f"How many tokens DRY searches. -1 is all. Default: {Sampling.dry_penalty_last_n}."
    )
    dry_sequence_breaker: Repeated | None = setting(
        None, "Sampling", "Text that ends a repeat, or `none`. Repeatable. Default: newline, colon, quote, asterisk."
    )
    logit_bias: Biases | None = setting(
        None, "Sampling", "A token id and its bias, such as 15043+1 or 15043-inf. Repeatable.", "-l"
    )
    ignore_eos: bool = setting(False, "Sampling", "Keep generating until the token limit.")

    grammar: str | None = setting(None, "Output", "A GBNF grammar for replies, unless a request has its own.")
    grammar_file: Text | None = setting(None, "Output", "The same, from a file.", is_path=True)
    json_schema: JsonObject | None = setting(
        None, "Output", "A JSON schema for replies, unless a request has its own.", "-j"
    )
    json_schema_file: Text | None = setting(None, "Output", "The same, from a file.", "-jf", is_path=True)
    reverse_prompt: Repeated | None = setting(
        None, "Output", "A stop string, unless a request has its own. Repeatable.", "-r", "--stop"
    )

    reasoning: Literal["on", "off", "auto"] = setting(
        "auto", "Chat", "Whether the model thinks. `auto` is on, unless --chat-template-kwargs turns it off.", "-rea"
    )
    reasoning_effort: Literal[Effort, "default"] | None = setting(
        None, "Chat", "The effort when a request names none. `default` is the template's own. Default: medium."
    )
    reasoning_effort_allow: Efforts | None = setting(
        None, "Chat", "The efforts that a request may name, with commas. `none` is always allowed. Default: all."
    )
    reasoning_effort_fallback: Effort = setting("medium", "Chat", "The effort that replaces any other.")
    reasoning_budget: Count = setting(-1, "Chat", "The most tokens of thinking. -1 is no limit.")
    reasoning_budget_message: str | None = setting(None, "Chat", "Text to end the thinking with when it is cut short.")
    reasoning_max_tokens_floor: Count = setting(
        0, "Chat", "Raise a request's token limit to at least this when the model may think."
    )
    chat_template_kwargs: JsonObject | None = setting(
        None, "Chat", "Variables for the chat template. A request's own override them."
    )
    reasoning_preserve: bool | None = setting(
        None, "Chat", "Keep earlier turns' thinking in the prompt. Default: the template decides."
    )
    chat_template: Text | None = setting(
        None, "Chat", "Replace the model's template with Jinja text, `chatml` or `llama3`."
    )
    chat_template_file: Text | None = setting(None, "Chat", "The same, from a file.", is_path=True)

    host: Text = setting("127.0.0.1", "Server", "The addresses to listen on, with commas.")
    port: Annotated[int, Interval(ge=0, le=65535)] = setting(8080, "Server", "The port. 0 picks a free one.")
    alias: Text | None = setting(None, "Server", "The model's name in the API. Default: its file name.", "-a")
    api_key: Texts | None = setting(None, "Server", "Keys that clients must send, with commas.")
    api_key_file: Text | None = setting(None, "Server", "A file of keys, one on each line.", is_path=True)
    cors_origins: Texts | None = setting(
        None,
        "Server",
        "Web sites that may call the server, with commas, or *. Default: local ones, or all if there is a key.",
    )
    allowed_hosts: Texts | None = setting(
        None, "Server", "More host names that a local server without a key answers to, or *."
    )
    api_prefix: Annotated[str, Field(pattern=r"^(/[^/\s{}]+)*$")] | None = setting(
        None, "Server", "A path to put before every route, such as /llm."
    )
    ssl_cert_file: Text | None = setting(None, "Server", "A PEM certificate, to serve HTTPS.", is_path=True)
    ssl_key_file: Text | None = setting(None, "Server", "Its private key.", is_path=True)
    cache_prompt: bool = setting(True, "Server", "Use the prompt cache, unless a request says otherwise.")
    prefill_assistant: bool = setting(True, "Server", "Continue a final assistant message.")
    webui: bool = setting(True, "Server", "Serve the chat page at /.", "--ui")
    metrics: bool = setting(False, "Server", "Serve /metrics for Prometheus.")
    slots: bool = setting(True, "Server", "Serve GET /slots.")
    slot_save_path: Text | None = setting(None, "Server", "The folder of saved slots.", is_path=True)
    sse_ping_interval: Seconds = setting(10, "Server", "Seconds of silence before a stream sends a ping. -1 is never.")
    drain_timeout: Seconds = setting(30, "Server", "Seconds that requests get to finish after SIGTERM. -1 is no limit.")
    sleep_idle_seconds: Annotated[float, Interval(ge=-1, le=1 << 31)] = setting(
        -1, "Server", "Unload the model after this long without a request. 0 and -1 are never."
    )
    models_dir: Text | None = setting(
        None, "Server", "Serve every model in this folder, unless --model names one.", is_path=True
    )
    models_max: Count = setting(4, "Server", "How many of those may be loaded at once. 0 is no limit.")
    models_autoload: bool = setting(True, "Server", "Load one of those when a request names it.")
