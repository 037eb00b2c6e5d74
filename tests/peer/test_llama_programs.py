"""llama.cpp's own programs read what we write, and we read what they do. They must be on the PATH."""

import shutil
import subprocess

import numpy as np
import pytest
from support.backends import Model, relative_error
from support.files import DATA, TRUNK

from ggtool.formats.gguf_read import read_gguf
from ggtool.rewrite.quantize.job import Options, dry_run, quantize
from ggtool.text.tokenizer import Tokenizer
from ggtool.weights.codecs import read_floats

pytestmark = pytest.mark.skipif(not shutil.which("llama-results"), reason="llama.cpp's programs are not on the PATH")
GOLDEN = np.load(DATA / "bonsai-tiny.npz")
TEXT = Tokenizer(read_gguf(TRUNK).metadata).decode(GOLDEN["long_tokens"])


def llama(program, *arguments):
    subprocess.run([f"llama-{program}", *map(str, arguments)], check=True, capture_output=True, timeout=300)


def their_logits(path):
    output = path.with_suffix(".results")
    llama("results", "-m", path, "-p", TEXT, "--no-escape", "-o", output, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    tensors = read_gguf(output).tensors
    assert np.frombuffer(tensors["tokens"].read_rows(), np.int32).tolist() == GOLDEN["long_tokens"].tolist()
    return read_floats(tensors["logits"]).reshape(GOLDEN["long_logits"].shape)


def unrotated(source, type_name, folder):
    quantize(str(source), type_name, folder / f"{type_name}.gguf", options=Options(unrotate=True))
    return folder / f"{type_name}.gguf"


@pytest.mark.parametrize(("type_name", "tolerance"), [("F32", 1e-3), ("F16", 3e-2)])
def test_an_unrotated_file_gives_the_golden_logits(grafted, type_name, tolerance, tmp_path, record_property):
    for source in (TRUNK, grafted):
        error = np.abs(their_logits(unrotated(source, type_name, tmp_path)) - GOLDEN["long_logits"]).max()
        record_property(source.name, f"largest error {error:.2g}")
        assert error < tolerance


@pytest.mark.parametrize("type_name", ["Q4_K_M", "Q5_K_M", "Q5_0", "Q5_1"])
def test_our_quantized_files_give_our_logits(type_name, tmp_path):
    path = unrotated(TRUNK, type_name, tmp_path)
    # It rounds its activations to int8, and the reference does not.
    assert relative_error(their_logits(path), Model(path, "reference").logits(GOLDEN["long_tokens"])) < 0.03


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q5_K_M"])
def test_a_mix_has_the_types_of_llama_quantize_but_for_the_gates(grafted, mix, tmp_path):
    source = unrotated(grafted, "F16", tmp_path)
    llama("quantize", source, tmp_path / "theirs.gguf", mix)
    quantize(str(source), mix, tmp_path / "ours.gguf")
    ours, theirs = (read_gguf(tmp_path / name).tensors for name in ("ours.gguf", "theirs.gguf"))
    differing = {name.split(".")[2] for name in ours if ours[name].type != theirs[name].type}
    assert differing == {"ssm_alpha", "ssm_beta"}


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_llama_imatrix_measures_the_trunk_and_not_the_head(grafted, form, tmp_path, caplog):
    source, imatrix = unrotated(grafted, "F16", tmp_path), tmp_path / f"imatrix.{form}"
    (tmp_path / "text").write_text(TEXT)
    llama("imatrix", "-m", source, "-f", tmp_path / "text", "-c", 128, "-o", imatrix, "--output-format", form)
    groups = {group.name: group for group in dry_run(str(source), "Q4_K", Options(imatrix=str(imatrix))).groups}
    assert groups["head"].tensor_types == {"Q8_0": 8}
    assert [record.message.split(",")[0] for record in caplog.records] == [
        "the importance matrix lacks 8 matrices of the MTP head"
    ]
