"""The traffic of a chat and of a coding agent, and what it makes the simulated card count."""

import itertools
import json
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from serving import post, server
from support.flagship_drafter import write_drafter

from ggtool.formats.gguf_read import read_gguf
from ggtool.text.tokenizer import Tokenizer
from traffic.model import MAX_WORDS, list_words, write_model

Json = dict[str, Any]

_N_USED_WORDS = 20_000
_HERE = Path(__file__).resolve().parent
_PARAMETERS = {"path": {"type": "string"}, "content": {"type": "string"}, "mode": {"enum": ["create", "append"]}}
_SCHEMA = {"type": "object", "properties": _PARAMETERS, "required": ["path", "content"]}
TOOLS = [{"type": "function", "function": {"name": f"tool_{index}", "parameters": _SCHEMA}} for index in range(20)]


class Writer:
    """Makes up text in which each word is one token. Words follow Zipf's law, and a few lines come again."""

    def __init__(self, seed: int, vocabulary: list[str]) -> None:
        self.random, self._lines = random.Random(seed), list[str]()
        self._words = self.random.sample(vocabulary, _N_USED_WORDS)
        self._weights = list(itertools.accumulate(1 / rank for rank in range(1, len(self._words) + 1)))

    def text(self, n_tokens: int) -> str:
        """Return lines of 11 words and a line break. About a tenth of them repeat three earlier ones."""
        lines: list[str] = []
        while 12 * len(lines) < n_tokens:
            if self._lines and self.random.random() < 0.04:
                start = self.random.randrange(len(self._lines))
                lines += self._lines[start : start + 3]
            else:
                words = self.random.choices(self._words, cum_weights=self._weights, k=11)
                lines.append("".join(f" {word}" for word in words))
        self._lines = self._lines[-300:] + lines
        return "\n".join(lines)


@dataclass
class Client:
    """Gives the card each reply's script, asks the server for it, and checks what is streamed back."""

    port: int
    folder: Path
    tokenizer: Tokenizer
    words: list[str]
    scale: float  # of the replies' lengths and the number of turns
    _seeds: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def scaled(self, n: int) -> int:
        return max(1, round(n * self.scale))

    def ask(self, writer: Writer, messages: list[Json], answer: str, **options: object) -> list[Json]:
        """Return the streamed deltas of a reply that is a short thought and then `answer`."""
        seed, reply = next(self._seeds), f"{writer.text(self.scaled(100))}\n</think>\n\n{answer}<|im_end|>"
        (self.folder / f"{seed}.json").write_text(json.dumps(self.tokenizer.encode(reply)))
        body = {"messages": messages, "seed": seed, "stream": True, **options}
        with post(self.port, "/v1/chat/completions", body) as response:
            assert response.status == 200, response.read()
            events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        return [choice["delta"] for event in events for choice in event["choices"]]

    def chat(self, writer: Writer, messages: list[Json]) -> Json:
        answer = writer.text(self.scaled(400)).strip()
        streamed = "".join(delta.get("content") or "" for delta in self.ask(writer, messages, answer))
        assert streamed == answer, "the reply is not its script"
        return {"role": "assistant", "content": answer}

    def write_file(self, writer: Writer) -> None:
        content, messages = writer.text(self.scaled(2000)), [_user(writer.text(2000))]
        values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in (("path", "a.txt"), ("content", content)))
        deltas = self.ask(
            writer, messages, f"<tool_call>\n<function=tool_7>\n{values}</function>\n</tool_call>", tools=TOOLS
        )
        arguments = "".join(call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ()))
        assert json.loads(arguments) == {"path": "a.txt", "content": content}, "the call is not its script"


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _short_chats(client: Client, writer: Writer, n_chats: int) -> None:
    for _ in range(client.scaled(n_chats)):
        client.chat(writer, [_user(writer.text(writer.random.randint(200, 6000)))])


def chat(client: Client) -> None:
    """Ten short chats, and then ten turns that take one conversation to 200,000 tokens."""
    writer, messages, n_turns = Writer(0, client.words), list[Json](), client.scaled(10)
    _short_chats(client, writer, 10)
    for _ in range(n_turns):
        messages.append(_user(writer.text(200_000 // n_turns - 400)))
        messages.append(client.chat(writer, messages))


def tool_call(client: Client, n_files: int = 3) -> None:
    writer = Writer(0, client.words)
    for _ in range(client.scaled(n_files)):
        client.write_file(writer)


def slots(client: Client) -> None:
    """An agent writes two files while three other clients chat."""
    writers = [Writer(seed, client.words) for seed in (1, 2, 3)]
    with ThreadPoolExecutor(4) as pool:
        work = [pool.submit(tool_call, client, 2), *(pool.submit(_short_chats, client, each, 8) for each in writers)]
        for future in work:
            future.result()


@contextmanager
def simulated_card(folder: Path, pace: float = 1) -> Iterator[None]:
    """Give the card to the processes that are started within."""
    path = os.pathsep.join(map(str, (_HERE / "hook", _HERE.parent)))
    variables = {"PYTHONPATH": path, "TRAFFIC_FOLDER": str(folder), "TRAFFIC_PACE": str(pace)}
    with mock.patch.dict(os.environ, variables, GGTOOL_CACHE=str(folder / "cache")):
        yield


CASES: dict[str, Callable[[Client], None]] = {"chat": chat, "tool_call": tool_call, "dflash": chat, "slots": slots}


def run_traffic(recipe: str, n_layers: int, names: list[str], is_quick: bool) -> dict[str, Json]:
    """Run each case on a server of its own.

    A quick run only counts. It has short replies, an instant card, and a tokenizer that each process builds quickly.
    """
    results, words = {}, list_words(_N_USED_WORDS if is_quick else MAX_WORDS)
    with tempfile.TemporaryDirectory() as name:
        model = write_model((folder := Path(name)) / "model.gguf", n_layers, len(words))
        tokenizer = Tokenizer(read_gguf(model, header_only=True).metadata)
        for case in names:
            flags = ["--recipe", recipe, "-m", model, "--backend", "cuda", "--repack-cache", "off"]
            if case == "dflash":
                flags += ["-md", write_drafter(folder / "drafter.gguf", short_vocabulary=True, n_trunk_layers=n_layers)]
            with (
                simulated_card(folder, int(not is_quick)),
                server(*flags, "-np", 4 if case == "slots" else 1) as (port, _),
            ):
                CASES[case](Client(port, folder, tokenizer, words, 0.1 if is_quick else 1))
            results[case] = json.loads((folder / "counts.json").read_bytes())
            if is_quick:
                del results[case]["idle_us_per_round"]
    return results
