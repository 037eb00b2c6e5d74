"""Settings go in, and one value comes out."""

import pickle
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

from support.files import DATA, ENCODER

from ggtool.backends import select
from ggtool.recipe.schema import Settings
from ggtool.resolve import forms
from ggtool.resolve.files import find_files
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve, text_model

DRAFTER = DATA / "bonsai-tiny-dflash2.gguf"
SETTINGS = Settings(model_draft=str(DRAFTER), mmproj=str(ENCODER), backend="cpu", threads=1, ctx_size=512, parallel=2)


def test_each_file_is_read_once_on_the_way_to_an_engine(grafted, monkeypatch):
    monkeypatch.setattr(forms, "read_gguf", reader := Mock(wraps=forms.read_gguf))
    resolved = resolve(replace(SETTINGS, model=str(grafted)))
    model = load_model(resolved)
    assert Counter(call.args[0] for call in reader.call_args_list) == {grafted: 1, DRAFTER: 1, ENCODER: 1}
    assert model.engine.plan is resolved.plan and resolved.plan.layout.draft_file.file is resolved.files.drafter
    assert (resolved.text.n_slots, resolved.text.n_positions) == (2, model.engine.capacity.n_positions)
    assert resolved.text.n_vocab == model.engine.arch.n_vocab


def test_what_requests_need_takes_no_device_and_can_be_sent(grafted, monkeypatch):
    monkeypatch.setattr(select, "_gpus", Mock(side_effect=AssertionError("a GPU was looked for")))
    text = text_model(find_files(replace(SETTINGS, model=str(grafted), backend="auto", temp=0.3)))
    sent = pickle.loads(pickle.dumps(text))
    assert (sent.alias, sent.n_positions, sent.sampling.temperature) == (grafted.name, 256, 0.3)
    assert (sent.image_reader.min_rows, sent.image_reader.max_rows) == (8, 1024)
    assert sent.tokenizer.encode("the river") == text.tokenizer.encode("the river")
