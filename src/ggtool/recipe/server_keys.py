"""Settings of replies and of the server."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from ggtool.engine.settings import Count, Penalty, Probability, RepeatPenalty, Seed, Temperature, TopK
from ggtool.recipe.setting import Text, setting


@dataclass(frozen=True)
class ServerKeys:
    """A sampling setting of None takes the model file's value, or else the engine's."""

    n_gpu_layers: Count | Literal["auto", "all"] = setting(
        "auto", "Runtime", "0 runs on the CPU. A GPU always takes every layer.", "-ngl", "--gpu-layers"
    )
    batch_size: Annotated[int, Interval(ge=1)] | None = setting(None, "Runtime", "A cap on --ubatch-size.", "-b")
    fit: Literal["on", "off"] = setting("on", "Runtime", "Off makes the model's whole window the default.", "-fit")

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

    host: Text = setting("127.0.0.1", "Server", "The address to listen on.")
    port: Annotated[int, Interval(ge=0, le=65535)] = setting(8080, "Server", "The port; 0 picks a free one.")
    alias: Text | None = setting(None, "Server", "The model's name in replies. Default: its file name.", "-a")
    webui: bool = setting(True, "Server", "Serve the chat page at /.", "--ui")
