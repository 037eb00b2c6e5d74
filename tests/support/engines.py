"""Engines over the tiny models, in this process."""

from unittest import mock

import numpy as np

from ggtool.backends import check
from ggtool.engine.job import MAX_CREDIT
from ggtool.engine.loading import load_engine
from ggtool.engine.request import Request
from ggtool.engine.settings import EngineSettings, Sampling
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Value, ValueType
from ggtool.formats.tensors import F32, I64
from ggtool.weights.architecture import head_names
from support.backends import target_of
from support.files import DATA, TRUNK, float_tensor, raw_tensor, rewrite

DFLASH2 = DATA / "bonsai-tiny-dflash2.gguf"
SHORT, LONG = (np.load(DATA / "bonsai-tiny.npz")[f"{name}_tokens"].tolist() for name in ("short", "long"))
GREEDY = Sampling(temperature=0)
SAMPLED = Sampling(seed=7, temperature=0.7, repeat_penalty=1.2, frequency_penalty=0.1, logit_bias={100: 2.0})
NANS = raw_tensor("", (256,), F32, np.full(256, np.nan, np.float32).tobytes())
SHORT_VOCABULARY = np.random.default_rng(0).permutation(512)[:437].tolist()
TURN_START, TURN_END = 507, 508


def engine_for(path, draft=None, backend="cpu", **settings):
    """It drafts with the head if there is one, at a fixed length: what `auto` drafts depends on timing."""
    file = read_gguf(path)
    settings = EngineSettings(**{"spec_type": "draft-mtp" if head_names(file) else "none", "n_threads": 1} | settings)
    with mock.patch.object(check, "kernel_errors", return_value={}):  # tested apart
        return load_engine(file, settings, target_of(backend), draft and read_gguf(draft))


def generate(engine, prompt, sampling=GREEDY, max_tokens=48, **options):
    *tokens, done = engine.generate(Request(prompt, sampling, max_tokens, n_probs=3, **options))
    return tokens, done


def generate_together(engine, requests):
    replies = [[] for _ in requests]
    jobs = [engine.submit(request, reply.append) for request, reply in zip(requests, replies, strict=True)]
    while not all(job.is_over for job in jobs):
        engine.reply_share.prompts_wait_until = 0  # or the clock would decide who takes part in a round
        for job in jobs:
            job.credit = MAX_CREDIT
        engine.step()
    return [(reply[:-1], reply[-1]) for reply in replies]


def ids(tokens):
    return [token.id for token in tokens]


def record_passes(model):
    """The spans of each of its passes from now on."""
    passes, name = [], "start" if hasattr(model, "start") else "run"
    run = getattr(model, name)
    setattr(model, name, lambda spans, *rules: passes.append(list(spans)) or run(spans, *rules))
    return passes


def write_cousin(path):
    """The trunk with a disturbed norm: a recurrent draft model that is right about half of the time."""
    norm = float_tensor("", np.random.default_rng(0).uniform(0.2, 1.8, 256))
    return rewrite(TRUNK, path, tensors={"output_norm.weight": norm})


def write_plain_dflash(source, path):
    """DFlash2 without its convolutions and selector."""
    return rewrite(source, path, tensors={n: None for n in read_gguf(source).tensors if "conv" in n or "selector" in n})


def write_short_dflash(source, path, tokens, kind=I64, table=None):
    """Write a drafter whose own output is the trunk's rows for `tokens`, still ternary and rotated."""
    trunk = read_gguf(TRUNK)
    output, ids = trunk.tensors["output.weight"], np.array(tokens if table is None else table, f"i{kind.block_bytes}")
    rows = b"".join(output.read_rows(range(token, token + 1)) for token in tokens)
    keys = {key: value for key, value in trunk.metadata.values.items() if key.startswith("prism.hadamard.")} | {
        "prism.hadamard.weight_names": Value.array(ValueType.STRING, ["output.weight"]),
        "prism.hadamard.inverse_weight_names": None,
    }
    tensors = {
        "output.weight": raw_tensor("", (len(tokens), output.n_columns), output.type, rows),
        "d2t": raw_tensor("", ids.shape, kind, ids.tobytes()),
    }
    return rewrite(source, path, keys, tensors)
