"""Perplexity, and divergence from a base model, by the method of `llama-perplexity`.

The text is cut into windows, each of which starts a new sequence. Only the predictions made in a
window's second half count, so that each has half a window of context or more.
"""

import gc
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ggtool import system
from ggtool.backends.select import open_target
from ggtool.engine.loading import load_engine
from ggtool.engine.scoring import log_softmax, next_token_logits
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.output import free_bytes
from ggtool.progress import format_bytes
from ggtool.text.tokenizer import Tokenizer
from ggtool.weights.architecture import check_model
from ggtool.weights.codecs import Floats

DEFAULT_WINDOW = 512
MIN_WINDOW = 8
_OUTPUT_ROWS = 64  # with logits, in one pass; the 27B's take 0.3 GB with the chooser's buffers
# The base's logits wait on disk as 16-bit distances below their row's best, down to 32 nats. The
# rounding adds about 1e-8 to a KL divergence.
_STEPS_PER_NAT = 2048
Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class Comparison:
    model: str
    perplexity: float
    kl_divergence: float  # of the model from this base, in nats: the mean over the scored tokens
    kl_divergence_error: float
    kl_divergence_p99: float
    same_top_token: float


@dataclass(frozen=True)
class Report:
    """The result of `ggtool eval`. Each `_error` is the standard error of the mean."""

    model: str
    backend: str
    cache_type_k: str
    cache_type_v: str
    window: int
    chunks: int
    tokens: int  # those that were scored
    perplexity: float
    perplexity_error: float
    base: Comparison | None


def _window_size(n_tokens: int, n_ctx_train: int, asked: int | None) -> int:
    if asked is None:
        return max(MIN_WINDOW, min(DEFAULT_WINDOW, n_ctx_train, n_tokens))
    if 0 < asked < MIN_WINDOW:
        raise GgtoolError(f"a window of {asked} is too short to score; pass -c {MIN_WINDOW} or more")
    return asked or n_ctx_train


def _cut_windows(model: Gguf, text: str, n_ctx: int | None, n_chunks: int | None) -> Tokens:
    """Cut the text into [windows, tokens]. If the model wants a BOS, that replaces each window's first token."""
    tokenizer = Tokenizer(model.metadata)
    tokens = tokenizer.encode(text, add_bos=True, parse_special=False)
    size = _window_size(len(tokens), check_model(model).n_ctx_train, n_ctx)
    if len(tokens) < size:
        advice = "use a longer text" + (", or a smaller -c" if len(tokens) >= MIN_WINDOW else "")
        raise GgtoolError(f"the text has {len(tokens)} tokens, and a window needs {size}; {advice}")
    windows = np.array(tokens[: len(tokens) // size * size]).reshape(-1, size)[:n_chunks]
    if tokenizer.adds_bos and tokenizer.bos is not None:
        windows[:, 0] = tokenizer.bos
    return windows


def _check_vocabulary(model: Gguf, base: Gguf, text: str) -> None:
    ours, theirs = check_model(model).n_vocab, check_model(base).n_vocab
    if ours != theirs:
        raise base.metadata.error(f"the base has {theirs:,} tokens, and the model {ours:,}; they cannot be compared")
    keys = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")
    if all(model.metadata.values.get(key) == base.metadata.values.get(key) for key in keys):
        return
    # Converters name padding differently, so the test is how the text comes out.
    if len({tuple(Tokenizer(file.metadata).encode(text, parse_special=False)) for file in (model, base)}) > 1:
        raise base.metadata.error("the base reads the text as other tokens than the model; they cannot be compared")


@dataclass
class _Pass:
    """One model's run over the text. The lists have an entry for each scored token."""

    file: Gguf
    settings: EngineSettings
    backend: str = ""
    surprisals: list[float] = field(default_factory=list)
    top_tokens: list[int] = field(default_factory=list)

    @property
    def perplexity(self) -> float:
        return math.exp(min(float(np.mean(self.surprisals)), 700))  # a broken model would overflow

    def log_probabilities(self, windows: Tokens) -> Iterator[Floats]:
        """Yield those of the scored rows, a few at a time. The model is in memory only while this runs."""
        from tqdm import tqdm

        size, target = windows.shape[1], open_target(self.settings.backend, self.settings.device)
        alone = replace(self.settings, n_slots=1, spec_type="none", cache_bytes=0)
        engine = load_engine(self.file, replace(alone, n_ctx=size, min_verify_rows=_OUTPUT_ROWS), target)
        self.backend = engine.backend.description
        try:
            for window in tqdm(windows, desc=self.file.path.name, unit="window", disable=None, leave=False):
                following = window[size // 2 + 1 :]
                for logits in next_token_logits(engine, window.tolist(), len(following)):
                    yield self._score(logits, following[: len(logits)])
                    following = following[len(logits) :]
        finally:
            del engine
            gc.collect()  # the next model needs this one's memory
            target.close()

    def _score(self, logits: Floats, following: Tokens) -> Floats:
        if not np.isfinite(logits).all():
            raise self.file.metadata.error("it gives logits that are NaN or infinite")
        rows = log_softmax(logits)
        self.surprisals += (-rows[np.arange(len(rows)), following]).tolist()
        self.top_tokens += logits.argmax(axis=1).tolist()
        return rows


def _standard_error(samples: list[float]) -> float:
    return float(np.std(samples, ddof=1)) / math.sqrt(len(samples))


def _spool(windows: Tokens, n_vocab: int) -> IO[bytes]:
    """Open a temporary file in the cache folder, since the system's own is often memory."""
    folder, size = system.cache_folder(), windows.shape[1]
    folder.mkdir(parents=True, exist_ok=True)
    n_bytes = 2 * n_vocab * len(windows) * (size - 1 - size // 2)
    if n_bytes > free_bytes(folder):
        raise GgtoolError(
            f"the base's logits need {format_bytes(n_bytes)} in {folder}, which has "
            f"{format_bytes(free_bytes(folder))}; score fewer than {len(windows)} windows, with --chunks"
        )
    return tempfile.TemporaryFile(dir=folder)


def _compare(ours: _Pass, theirs: _Pass, windows: Tokens) -> Comparison:
    """Compare a model with its base. One runs after the other, so that the two need not fit in memory together."""
    divergences: list[float] = []
    with _spool(windows, check_model(ours.file).n_vocab) as spool:
        for rows in theirs.log_probabilities(windows):
            steps = (rows.max(axis=1, keepdims=True) - rows) * _STEPS_PER_NAT + 0.5
            spool.write(np.minimum(steps, 65535).astype(np.uint16).tobytes())
        spool.seek(0)
        for rows in ours.log_probabilities(windows):
            stored = np.frombuffer(spool.read(2 * rows.size), np.uint16).reshape(rows.shape)
            base_rows = log_softmax(stored * np.float32(-1 / _STEPS_PER_NAT))
            divergences += (np.exp(base_rows) * (base_rows - rows)).sum(axis=1, dtype=np.float64).tolist()
    return Comparison(
        str(theirs.file.path),
        theirs.perplexity,
        max(0.0, float(np.mean(divergences))),
        _standard_error(divergences),
        max(0.0, float(np.percentile(divergences, 99))),
        float(np.mean(np.equal(ours.top_tokens, theirs.top_tokens))),
    )


def evaluate(
    model: Gguf, text: str, settings: EngineSettings, base: Gguf | None = None, n_chunks: int | None = None
) -> Report:
    """Measure perplexity in windows of `settings.n_ctx`, and divergence from a base, which runs with an f16 cache."""
    windows, ours, comparison = _cut_windows(model, text, settings.n_ctx, n_chunks), _Pass(model, settings), None
    if base:
        _check_vocabulary(model, base, text)
        comparison = _compare(ours, _Pass(base, replace(settings, key_type="f16", value_type="f16")), windows)
    else:
        for _ in ours.log_probabilities(windows):
            pass
    return Report(
        model=str(model.path),
        backend=ours.backend,
        cache_type_k=settings.key_type,
        cache_type_v=settings.value_type,
        window=windows.shape[1],
        chunks=len(windows),
        tokens=len(ours.surprisals),
        perplexity=ours.perplexity,
        perplexity_error=ours.perplexity * _standard_error(ours.surprisals),
        base=comparison,
    )
