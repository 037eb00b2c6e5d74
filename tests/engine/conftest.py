import numpy as np
import pytest
from support.checkpoints import CONFIGS, trunk_weights, write_checkpoint
from support.engines import DFLASH2, SHORT_VOCABULARY, write_cousin, write_plain_dflash, write_short_dflash
from support.files import float_tensor, rewrite

from ggtool.formats.tensors import I32
from ggtool.rewrite.quantize.job import quantize


@pytest.fixture(scope="session")
def draft_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafters")
    plain = write_plain_dflash(DFLASH2, folder / "dflash.gguf")
    # Without its convolutions the drafter is nearly always wrong. With flat logits and so few tokens that all are
    # candidates, it follows a request's biases and noise instead.
    flat = rewrite(plain, folder / "flat.gguf", tensors={"output_norm.weight": float_tensor("", np.full(256, 0.05))})
    letters = list(b"zyxwvutsrqponmlkjihgfedcba ")
    return {
        None: None,
        "dflash2": DFLASH2,
        "dflash": plain,
        "dflash2-d2t": write_short_dflash(DFLASH2, folder / "dflash2-d2t.gguf", SHORT_VOCABULARY),
        "dflash-d2t": write_short_dflash(flat, folder / "dflash-d2t.gguf", letters, I32),
        "cousin": write_cousin(folder / "cousin.gguf"),
    }


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    write_checkpoint(folder / "qwen3", CONFIGS["qwen3"], trunk_weights(CONFIGS["qwen3"]))
    quantize(str(folder / "qwen3"), "F16", folder / "qwen3.gguf")
    return folder / "qwen3.gguf"
