"""The Language and Back ends checks: short texts score like language, and a GPU scores them as the CPU does."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ggtool.backends.select import Target
from ggtool.engine.engine import Engine
from ggtool.engine.loading import load_engine
from ggtool.engine.scoring import PARAGRAPH, log_softmax, mean_loss, next_token_logits, noise_loss
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.measure.doctor.pace import Pace
from ggtool.measure.doctor.verdict import REPORT_IT, Verdict, judged
from ggtool.text.tokenizer import Tokenizer
from ggtool.weights.codecs import Floats

PASSAGES = {
    "English": PARAGRAPH,
    "code": '''\
def count_words(path):
    """Return a dictionary that maps each word in the file to its count."""
    counts = {}
    with open(path) as file:
        for line in file:
            for word in line.split():
                if word not in counts:
                    counts[word] = 0
                counts[word] += 1
    return counts
''',
    "Russian": "Москва является столицей России и самым большим городом страны. В ней живёт более двенадцати миллионов "
    "человек. Каждый год сюда приезжают туристы со всего мира, чтобы увидеть Кремль и Красную площадь. Зимой в городе "
    "холодно и часто идёт снег, а летом бывает очень тепло.",
}
MIN_TOKENS, _MAX_TOKENS = 24, 72  # of a passage
_N_UNSCORED = 8  # a text's first tokens are hard to guess for any model
# In nats a token. Back ends round differently, and a cache of few bits magnifies that.
_MAX_DIVERGENCE = 0.1


@dataclass(frozen=True)
class Scored:
    """A text, and the logits that predict its last tokens."""

    tokens: list[int]
    logits: Floats

    @staticmethod
    def of(engine: Engine, tokens: list[int], n_scored: int) -> "Scored":
        return Scored(tokens, np.vstack(list(next_token_logits(engine, tokens, n_scored))))

    @property
    def loss(self) -> float:
        return mean_loss([self.logits], self.tokens[-len(self.logits) :])


def encode_passages(tokenizer: Tokenizer, passages: Mapping[str, str]) -> dict[str, list[int]]:
    encoded = {name: tokenizer.encode(text[:4096], True, parse_special=False) for name, text in passages.items()}
    if (n_tokens := min(map(len, encoded.values()))) < MIN_TOKENS:
        raise GgtoolError(f"the text has {n_tokens} tokens, and at least {MIN_TOKENS} are needed")
    return encoded


def score_passages(engine: Engine, passages: Mapping[str, list[int]], pace: Pace) -> dict[str, Scored]:
    size = pace.n_prompt if engine.capacity.max_outputs >= 4 else pace.n_reply
    starts = {name: tokens[: size(MIN_TOKENS, _MAX_TOKENS)] for name, tokens in passages.items()}
    return {name: Scored.of(engine, tokens, len(tokens) - _N_UNSCORED) for name, tokens in starts.items()}


def check_language(scored: Mapping[str, Scored], n_vocab: int) -> Verdict:
    losses, limit = {name: each.loss for name, each in scored.items()}, noise_loss(n_vocab)
    holds, listed = max(losses.values()) < limit, ", ".join(f"{name} {loss:.2f}" for name, loss in losses.items())
    summary = f"{'' if holds else 'the model is noise: '}loss in nats a token: {listed}; noise is above {limit:.2f}"
    advice = (
        "if Back ends fails too, the GPU is at fault. Otherwise run `ggtool cache clean repacked`, and then download "
        "or convert the model again. A model of another language needs a text of its own: --text FILE"
    )
    figures = {f"{name.lower()}_loss": loss for name, loss in losses.items()} | {"noise_loss": limit}
    return judged("Language", holds, summary, figures, advice)


def load_on_cpu(file: Gguf, served: EngineSettings, n_positions: int) -> Engine:
    """Load the trunk alone, with the served types of cache."""
    alone = replace(served, n_slots=1, spec_type="none", images=None, cache_bytes=0)
    settings = replace(alone, n_ctx=n_positions, kv_vram_cells=None, prefill_rows=None, min_verify_rows=16)
    return load_engine(file, settings, Target("cpu"))


def check_against_cpu(check: str, cpu: Engine, texts: list[Scored], seconds_each: float) -> Verdict:
    """Compare by KL divergence from the CPU. A slow CPU scores only the start of each text."""
    divergences, same_top = list[float](), list[bool]()
    for text in texts:
        deadline, n_done = time.perf_counter() + seconds_each, 0
        for logits in next_token_logits(cpu, text.tokens, len(text.logits)):
            right, found = log_softmax(logits), log_softmax(text.logits[n_done : n_done + len(logits)])
            with np.errstate(invalid="ignore"):
                divergences += (np.exp(right) * (right - found)).sum(axis=1, dtype=np.float64).tolist()
            same_top += (right.argmax(axis=1) == found.argmax(axis=1)).tolist()
            n_done += len(logits)
            if time.perf_counter() > deadline:
                break
    divergence, agreement = float(np.mean(divergences)), float(np.mean(same_top))
    depth = max(len(text.tokens) for text in texts)
    summary = (
        f"KL divergence from the CPU {divergence:.5f} (limit {_MAX_DIVERGENCE}), and the same top token in "
        f"{agreement:.0%} of {len(same_top)} rows, within {depth:,} positions"
    )
    figures = {"kl_divergence": divergence, "same_top_token": agreement, "rows": len(same_top), "positions": depth}
    advice = f"update the GPU's driver, or use --backend cpu; {REPORT_IT}"
    return judged(check, divergence < _MAX_DIVERGENCE, summary, figures, advice)
