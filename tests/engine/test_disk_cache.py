"""A prompt that is resumed from disk gives the bits of a cold run, and a bad disk costs only the reuse."""

import errno
import os
import random
import threading
from functools import cache

import numpy as np
import pytest
from support.engines import DFLASH2, GREEDY, LONG, engine_for, generate, generate_together, ids
from support.files import ENCODER, TRUNK, float_tensor, rewrite
from support.images import noise, read_image, saved

from ggtool.engine.cache.disk import identity, resuming, transfers
from ggtool.engine.prefix import PrefixKeys, shared_length
from ggtool.engine.request import Request
from ggtool.engine.settings import ImageSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.store import prompts
from ggtool.store.contents import clean_cache, list_cache
from ggtool.text.image_marks import IMAGE_ROW


def text(seed, length):
    return random.Random(seed).choices(range(32, 127), k=length)


PROMPT = text(0, 600)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/prompts"


def start(path=TRUNK, draft=None, budget=1 << 30, **settings):
    stamps = identity.stamps_of(read_gguf(path), draft and read_gguf(draft))
    engine = engine_for(path, draft, **{"n_ctx": 2048, "kv_unified": True} | settings)
    engine.cache_on_disk(budget, stamps)
    return engine


@cache
def cold(prompt, path):
    return generate(engine_for(path, n_ctx=2048), prompt, max_tokens=4)[0]


def n_reused(engine, prompt=PROMPT, path=TRUNK, **options):
    tokens, done = generate(engine, prompt, max_tokens=4, **options)
    assert tokens == cold(tuple(prompt), path)
    return done.timings.n_cached


def files(home, pattern="*.p*"):
    return sorted(home.glob(f"*/{pattern}"))


def run_until_over(engine, request):
    """Unlike `generate`, this does not wait for the writes."""
    return generate_together(engine, [request])[0]


def test_keys_agree_exactly_as_far_as_the_tokens_do():
    a = text(0, 2100)
    for n_shared in (0, 5, 1023, 1024, 1025, 2048):
        b = [*a[:n_shared], 0, *a[n_shared + 1 :]]
        ours, theirs = PrefixKeys(a, b"salt"), PrefixKeys(b, b"salt")
        assert [n for n in range(2101) if ours.at(n) == theirs.at(n)] == list(range(shared_length(a, b) + 1))
        assert ours.at(n_shared) == PrefixKeys(a[:n_shared], b"salt").at(n_shared) != PrefixKeys(a, b"").at(n_shared)


@pytest.mark.parametrize(
    ("draft", "settings"),
    [
        (None, {"kv_vram_cells": 304, "cache_bytes": 0}),
        (None, {"draft_window": 100, "prefill_rows": 64}),
        (None, {"ingest_tail": 300}),
        ("dflash2", {"spec_type": "draft-dflash"}),
        ("cousin", {"spec_type": "draft-simple,draft-mtp"}),
    ],
)
def test_a_new_engine_has_the_same_text_drafts_and_drafters_caches(grafted, draft_files, draft, settings):
    def outcome(engine):
        tokens, done = generate(engine, PROMPT, max_tokens=24)
        rounds = (done.timings.n_rounds, done.timings.n_drafted, done.timings.n_accepted)
        slot = engine._slots[0]
        caches = [[part.view.tobytes() for part in drafter.past(slot, range(288))] for drafter in engine.chain.learned]
        return (tokens, rounds, caches), done.timings.n_cached

    expected, _ = outcome(start(grafted, draft_files[draft], **settings))
    assert outcome(start(grafted, draft_files[draft], **settings)) == (expected, 599)


def test_another_back_end_resumes_from_its_own_files_only(dense):
    generate(start(dense), PROMPT[:260], max_tokens=1)
    replies = [generate(start(dense, backend="reference", n_ctx=288), PROMPT[:260], max_tokens=3) for _ in range(2)]
    assert replies[0][0] == replies[1][0] and [done.timings.n_cached for _, done in replies] == [0, 259]


def test_a_next_turn_resumes_after_the_reply_and_writes_only_what_is_new(grafted, home):
    reply, _ = generate(start(grafted), PROMPT, max_tokens=70)
    before = {path: path.stat().st_ino for path in files(home)}
    assert n_reused(start(grafted), [*PROMPT, *ids(reply), *text(1, 110)]) == 669
    assert {path: path.stat().st_ino for path in before} == before
    new = [path.name.split("-")[1] + path.suffix for path in files(home) if path not in before]
    assert sorted(new) == ["00000768.page"] * 2 + ["00000779.page"] * 2 + ["00000779.point"]


def test_another_question_on_the_same_text_resumes_before_it_and_beside_a_parked_one(monkeypatch):
    monkeypatch.setattr(resuming, "BATCH_BYTES", 1)
    document, other = text(1, 900), text(2, 300)
    n_reused(start(), document)
    n_reused(engine := start(), other, cache_prompt=False)
    assert n_reused(engine, [*document[:-100], *text(3, 20)]) == 899 - 256
    assert n_reused(engine, other) == 299


def test_images_are_reused_without_encoding_but_not_swapped_or_from_another_encoder(grafted, tmp_path, home):
    def outcome(images, encoder=ENCODER):
        engine = start(grafted, images=ImageSettings(read_gguf(encoder), max_rows=16))
        tokens, done = generate(engine, prompt, max_tokens=8, images=images)
        return (tokens, done.timings.n_drafted, done.timings.n_accepted), done.timings.n_cached, engine.images.n_encoded

    a, b = (read_image(saved(noise(seed))) for seed in range(2))
    # The first image lies across the end of a page, and a checkpoint within the second.
    prompt = [*PROMPT[:250], *[IMAGE_ROW] * 9, *text(1, 300), *[IMAGE_ROW] * 9, *text(2, 252)]
    first, *_ = outcome([a, b])
    assert outcome([a, b]) == (first, len(prompt) - 1, 0)
    swapped, n_cached, _ = outcome([b, a])
    assert n_cached == 0 and swapped != first
    for path in files(home, "*0819-*.point"):
        path.unlink()
    assert outcome([a, b]) == (first, 563, 1)
    bias = float_tensor("", np.ones(256))
    assert outcome([a, b], rewrite(ENCODER, tmp_path / "other.gguf", tensors={"mm.2.bias": bias}))[1] == 0


def test_a_model_without_recurrent_layers_resumes_at_any_page(dense):
    assert [n_reused(start(dense), PROMPT, dense) for _ in range(2)] == [0, 599]
    assert n_reused(start(dense), [*PROMPT[:550], 32], dense) == 512


@pytest.mark.parametrize(
    "change",
    [
        {"key_type": "q8_0"},
        {"draft_depth_max": 400},
        {"draft": DFLASH2, "spec_type": "draft-dflash"},
    ],
)
def test_other_settings_share_nothing(grafted, change, home):
    generate(start(grafted), LONG, max_tokens=1)
    assert files(home, "*.point")
    assert generate(start(grafted, **change), LONG, max_tokens=1)[1].timings.n_cached == 0


def test_another_layout_shares_nothing_but_other_slots_and_windows_do(monkeypatch):
    n_reused(start())
    assert n_reused(start(n_slots=2, n_ctx=700, n_threads=2), slot=1) == 599
    monkeypatch.setattr("ggtool.engine.cache.slot_file.LAYOUT_VERSION", 99)
    assert n_reused(start()) == 0


def alter_in_place(path):
    """In a row that no digest samples, and with the file's size and time kept."""
    tensor, status = read_gguf(path).tensors["blk.0.ffn_down.weight"], path.stat()
    with path.open("r+b") as file:
        file.seek(tensor.offset + tensor.row_bytes)
        file.write(bytes(tensor.row_bytes * 8))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_model_or_drafter_that_was_altered_in_place_shares_nothing(tmp_path, home):
    model, draft = (rewrite(TRUNK, tmp_path / name) for name in ("model.gguf", "draft.gguf"))
    for altered in (None, draft, model):
        if altered:
            alter_in_place(altered)
        tokens, done = generate(start(model, draft, spec_type="draft-simple"), LONG, max_tokens=4)
        assert done.timings.n_cached == 0
    assert tokens != cold(tuple(LONG), TRUNK) and len({path.parent for path in files(home)}) == 3


def test_a_model_that_is_replaced_while_it_loads_stores_nothing(tmp_path, home, caplog):
    path = rewrite(TRUNK, tmp_path / "model.gguf")
    stamps, engine = identity.stamps_of(read_gguf(path)), engine_for(path)
    rewrite(TRUNK, tmp_path / "new.gguf", tensors={"output_norm.weight": float_tensor("", np.ones(256))}).replace(path)
    engine.cache_on_disk(1 << 30, stamps)
    n_reused(engine)
    assert not files(home) and "changed while it was being loaded" in caplog.text


def test_damage_to_a_file_costs_only_what_needs_it_and_is_mended(grafted, home):
    prompt = text(1, 780)
    n_reused(start(grafted), prompt)
    for pattern, n_left in (("*0779-*.point", 523), ("*0768-*-0-0.page", 523), ("*0512-" + "?" * 32 + ".page", 0)):
        (path,) = files(home, pattern)
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 4
        path.write_bytes(data)
        assert n_reused(start(grafted), prompt) == n_left
    assert n_reused(start(grafted), prompt) == 779


def test_a_full_disk_costs_only_the_reuse_and_only_while_it_is_full(monkeypatch, home, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = start()
    with monkeypatch.context() as patch:
        patch.setattr(prompts.system, "replace_file", refuse)
        n_reused(engine), n_reused(engine)
    assert caplog.text.count("No space left") == 1 and not files(home) and not (home / "unfinished").exists()
    n_reused(engine)
    assert n_reused(start()) == 599


def test_a_folder_that_cannot_be_made_costs_only_the_reuse(home, caplog):
    home.parent.mkdir()
    home.touch()
    assert n_reused(start()) == 0 and "was not updated" in caplog.text


def test_a_sequence_past_the_budget_keeps_its_start_and_a_reply_never_displaces_its_prompt(home):
    prompt = text(1, 1200)
    generate(start(budget=3_100_000), prompt, max_tokens=1)
    assert n_reused(start(budget=3_100_000), prompt) == 1199 - 256
    clean_cache(["prompts"])
    generate(start(budget=2_400_000), PROMPT, max_tokens=70)
    assert n_reused(start()) == 599


def test_requests_go_on_while_the_writer_is_stuck_and_its_queue_is_bounded(monkeypatch, home):
    queued, is_free, write = [], threading.Event(), transfers.Transfers.write
    monkeypatch.setattr(transfers, "MAX_QUEUED_BYTES", 600_000)
    monkeypatch.setattr(prompts.PromptFolder, "tidy", lambda _: is_free.wait(120))
    monkeypatch.setattr(transfers.Transfers, "write", lambda *args: queued.extend(args[2:]) or write(*args))
    engine, prompt = start(), text(1, 1200)
    assert run_until_over(engine, Request(prompt, GREEDY, 4, n_probs=3))[0] == cold(tuple(prompt), TRUNK)
    assert queued == [256 * 2048] * 2 and not files(home)
    is_free.set()
    engine.flush()
    assert n_reused(start(), prompt) == 1199


def test_other_slots_go_on_while_a_read_is_stuck_and_the_request_then_gives_it_up(monkeypatch, caplog):
    n_reused(start())
    is_free, engine, events = threading.Event(), start(n_slots=2), []
    monkeypatch.setattr(prompts.PromptFolder, "read", lambda *_: is_free.wait(120) and None)
    monkeypatch.setattr(transfers, "PATIENCE_SECONDS", 120)
    job = engine.submit(Request(PROMPT, GREEDY, 4, n_probs=3), events.append)
    assert len(run_until_over(engine, Request(text(1, 20), GREEDY, 30))[0]) == 30 and not events
    monkeypatch.setattr(transfers, "PATIENCE_SECONDS", 0)
    while not job.is_over:
        engine.step()
    is_free.set()
    assert events[:-1] == cold(tuple(PROMPT), TRUNK) and "does not answer" in caplog.text


def test_a_request_that_is_cancelled_leaves_what_it_read_and_one_cancelled_in_mid_load_harms_nothing(monkeypatch):
    engine = start(prefill_rows=100)
    job = engine.submit(Request(PROMPT), lambda _: None)
    while engine.status().slots[0].n_positions < 400:
        engine.step()
    job.cancel()
    engine.flush()
    engine, restore = start(), resuming.extents.restore
    job = engine.submit(Request(PROMPT), lambda _: None)
    with monkeypatch.context() as patch:
        patch.setattr(resuming.extents, "restore", lambda *args: job.cancel() or restore(*args))
        while not job.is_over:
            engine.step()
    assert n_reused(engine) == 443


def test_a_pass_that_is_interrupted_stores_nothing(home):
    engine = start(prefill_rows=100)
    engine.submit(Request(PROMPT), lambda _: None)
    while engine.status().slots[0].n_positions < 400:
        engine.step()
    run = engine.trunk.start
    engine.trunk.start = lambda *args: run(*args) or signal_arrives()
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    engine.abort(GgtoolError("stopping"))
    engine.flush()
    assert not files(home) and (home / "bytes").exists()  # so the cache was on


def signal_arrives():
    raise KeyboardInterrupt


def test_without_cache_prompt_nothing_is_written_or_read(home):
    n_reused(start(), cache_prompt=False)
    assert not files(home)
    n_reused(start())
    assert n_reused(start(), cache_prompt=False) == 0


def test_erasing_a_slot_leaves_only_what_other_slots_alone_have_used(home):
    engine = start(n_slots=2)
    n_reused(engine, LONG, slot=1)
    others = files(home)
    generate(start(), text(99, 260), max_tokens=1)  # as before a sleep
    for seed in range(20):  # more than are ever parked
        generate(engine, text(seed, 260), max_tokens=1, slot=0)
    assert set() < set(others) < set(files(home))
    engine.erase_slot(0)[1].result()
    assert files(home) == others
    n_reused(engine, slot=0)
    engine.erase_slot(0)
    assert n_reused(engine) == 0


def test_an_erasure_that_fails_says_so(monkeypatch):
    n_reused(engine := start())
    monkeypatch.setattr(prompts, "_remove", lambda path: False)
    monkeypatch.setattr(prompts, "PATIENCE_SECONDS", 0)
    assert "cannot be removed" in str(engine.erase_slot(0)[1].exception())
    assert n_reused(engine) == 599


def test_owners_share_nothing_in_memory_or_on_disk():
    engine = start()
    assert [n_reused(engine, owner=owner) for owner in ("a", "b", "a")] == [0, 0, 599]
    assert [n_reused(start(), owner=owner) for owner in ("b", "")] == [599, 0]


def test_the_cache_command_lists_and_clears_it_under_a_running_engine(home):
    n_reused(engine := start())
    (listed,) = list_cache()
    assert listed.kind == "prompts" and TRUNK.name in listed.source and listed.bytes > 600 * 2048
    assert clean_cache([TRUNK.name]) == ([listed], []) and not files(home)
    n_reused(engine)
    assert n_reused(start()) == 599
