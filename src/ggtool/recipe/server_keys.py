"""Settings of replies and of the server."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Interval, MinLen
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import from_json

from ggtool.engine.settings import Count, DryFactor, Penalty, Probability, RepeatPenalty, Seed, Temperature, TopK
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
        "auto", "Runtime", "0 runs on the CPU. A GPU always takes every layer.", "-ngl", "--gpu-layers"
    )
    batch_size: Annotated[int, Interval(ge=1)] | None = setting(None, "Runtime", "A cap on --ubatch-size.", "-b")
    fit: Literal["on", "off"] = setting("on", "Runtime", "Off makes the model's whole window the default.", "-fit")
    cache_disk: Size = setting(
        0, "Runtime", "Disk for a prompt cache that outlasts the process, such as 20GiB. It stores conversations."
    )

    n_predict: Count = setting(-1, "Sampling", "Most tokens in a reply; -1 is no limit.", "-n", "--predict")
    temp: Temperature | None = setting(None, "Sampling", "Temperature; 0 is greedy.", "--temperature")
    top_k: TopK | None = setting(None, "Sampling", "Keep this many tokens; 0 keeps all.")
    top_p: Probability | None = setting(None, "Sampling", "Keep the best tokens up to this probability.")
    min_p: Probability | None = setting(None, "Sampling", "Drop tokens below this share of the best one's probability.")
    seed: Seed | None = setting(None, "Sampling", "Fixes the text; -1 draws a seed for each request.", "-s")
    presence_penalty: Penalty | None = setting(None, "Sampling", "Subtracted from each recent token's logit.")
    frequency_penalty: Penalty | None = setting(None, "Sampling", "Subtracted for each recent use of a token.")
    repeat_penalty: RepeatPenalty | None = setting(None, "Sampling", "Divides each recent token's logit.")
    repeat_last_n: Count | None = setting(None, "Sampling", "How many tokens count as recent; -1 is all.")
    dry_multiplier: DryFactor | None = setting(None, "Sampling", "The penalty for lengthening a repeat; 0 is none.")
    dry_base: DryFactor | None = setting(None, "Sampling", "Multiplies that for each further token of the repeat.")
    dry_allowed_length: Count | None = setting(None, "Sampling", "Tokens that may repeat for free.")
    dry_penalty_last_n: Count | None = setting(None, "Sampling", "How many tokens are searched for repeats; -1 is all.")
    dry_sequence_breaker: Repeated | None = setting(None, "Sampling", "A text that ends a repeat, or none. Repeatable.")
    logit_bias: Biases | None = setting(None, "Sampling", "A token id and its bias, such as 15043+1. Repeatable.", "-l")
    ignore_eos: bool = setting(False, "Sampling", "Never end a reply before its limit.")

    reasoning: Literal["on", "off", "auto"] = setting(
        "auto", "Chat", "Whether the model thinks; auto is on, unless --chat-template-kwargs says otherwise.", "-rea"
    )
    reasoning_effort: Literal[Effort, "default"] | None = setting(
        None, "Chat", "The effort when a request names none; default is the template's own. Default: medium."
    )
    reasoning_effort_allow: Efforts | None = setting(None, "Chat", "The efforts that a request may name, with commas.")
    reasoning_effort_fallback: Effort = setting("medium", "Chat", "Stands in for an effort that is not allowed.")
    reasoning_budget: Count = setting(-1, "Chat", "Most tokens in a thought; -1 is no limit.")
    reasoning_budget_message: str | None = setting(None, "Chat", "Ends a thought that is cut short.")
    reasoning_max_tokens_floor: Count = setting(0, "Chat", "Lifts a smaller output cap to this, if the model thinks.")
    chat_template_kwargs: JsonObject | None = setting(None, "Chat", "Variables for the template, as a JSON object.")
    reasoning_preserve: bool | None = setting(None, "Chat", "Keep past thoughts in the prompt. Default: by template.")
    chat_template: Text | None = setting(None, "Chat", "A Jinja template in place of the model's, or chatml or llama3.")
    chat_template_file: Text | None = setting(None, "Chat", "The same, from a file.", is_path=True)

    host: Text = setting("127.0.0.1", "Server", "The address to listen on, or several with commas.")
    port: Annotated[int, Interval(ge=0, le=65535)] = setting(8080, "Server", "The port; 0 picks a free one.")
    alias: Text | None = setting(None, "Server", "The model's name in replies. Default: its file name.", "-a")
    api_key: Texts | None = setting(None, "Server", "The key that clients must send, or several with commas.")
    api_key_file: Text | None = setting(None, "Server", "A file of further keys, one to a line.", is_path=True)
    cors_origins: Texts | None = setting(
        None, "Server", "The sites whose pages may call the server, or *. Default: this machine's, or with a key all."
    )
    allowed_hosts: Texts | None = setting(None, "Server", "Other names for a loopback server that has no key, or *.")
    api_prefix: Annotated[str, Field(pattern=r"^(/[^/\s{}]+)*$")] | None = setting(
        None, "Server", "A path before every route, such as /llm."
    )
    ssl_cert_file: Text | None = setting(None, "Server", "A PEM certificate, to serve HTTPS.", is_path=True)
    ssl_key_file: Text | None = setting(None, "Server", "Its private key.", is_path=True)
    grammar: str | None = setting(None, "Server", "GBNF for each request that has no grammar or schema.")
    grammar_file: Text | None = setting(None, "Server", "The same, from a file.", is_path=True)
    json_schema: JsonObject | None = setting(None, "Server", "A schema for each such request.", "-j")
    json_schema_file: Text | None = setting(None, "Server", "The same, from a file.", "-jf", is_path=True)
    reverse_prompt: Repeated | None = setting(None, "Server", "A stop string, if a request has none. Repeatable.", "-r")
    cache_prompt: bool = setting(True, "Server", "Use the prompt cache, unless a request says otherwise.")
    prefill_assistant: bool = setting(True, "Server", "Continue a final assistant message.")
    webui: bool = setting(True, "Server", "Serve the chat page at /.", "--ui")
    metrics: bool = setting(False, "Server", "Serve /metrics for Prometheus.")
    slots: bool = setting(True, "Server", "Serve GET /slots.")
    slot_save_path: Text | None = setting(None, "Server", "The folder of saved slots.", is_path=True)
    sse_ping_interval: Seconds = setting(10, "Server", "Seconds of silence before a stream sends a ping; -1 is never.")
    drain_timeout: Seconds = setting(
        30, "Server", "Seconds that requests get to finish after SIGTERM, or Ctrl-Break on Windows; -1 is no limit."
    )
    sleep_idle_seconds: Annotated[float, Interval(ge=-1, le=1 << 31)] = setting(
        -1, "Server", "Free the model's memory after this long without a request; -1 is never."
    )
    models_dir: Text | None = setting(None, "Server", "Serve each GGUF and recipe in this folder.", is_path=True)
    models_max: Count = setting(4, "Server", "Most of those that are loaded at once; 0 is no limit.")
    models_autoload: bool = setting(True, "Server", "Load one of those when a request names it.")
