"""`--recipe auto`, and refusals before a download. The hub has the 27B's headers, and the cards only say their size."""

import logging
import re
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import pytest
from support import flagship
from support.backends import card
from support.files import TRUNK, sha256
from support.processes import ggtool

from ggtool import system
from ggtool.backends import check, select
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import DeviceError
from ggtool.backends.opencl import device as opencl
from ggtool.cli.plan import describe_plan
from ggtool.engine.build.plan import DoesNotFitError
from ggtool.formats.gguf_write import encode_header, pad, place
from ggtool.formats.metadata import Value, ValueType
from ggtool.formats.tensors import Q4_0, Q8_0
from ggtool.hub.published import PUBLISHED
from ggtool.recipe.files import load_recipe, resolve_settings
from ggtool.resolve.auto_recipe import choose_recipe
from ggtool.resolve.files import find_files
from ggtool.resolve.preparation import prepare_files, run_steps, with_checked_steps
from ggtool.store.contents import clean_cache
from ggtool.store.entries import entries

GIB = 1 << 30
REAL_HEADER_BYTES = 11_120_992


@cache
def header_and_size(type_name, part, head_type=Q8_0, header_bytes=0):
    keys, tensors = flagship.describe(type_name, flagship.N_LAYERS, part)
    table, data_bytes = place([replace(t, type=head_type) if t.type == Q8_0 else t for t in tensors], 32)
    n_words = max(0, header_bytes - len(encode_header(keys, table))) // 1008  # in place of a vocabulary
    header = pad(encode_header(keys | {"words": Value.array(ValueType.STRING, ["a" * 1000] * n_words)}, table), 32)
    return header, len(header) + data_bytes


def publish_bonsai_2(hub, header_bytes):
    recipe = load_recipe("12gb-262k").settings
    hub.publish_header(recipe["model"], *header_and_size("PTQ1_0", "trunk", Q8_0, header_bytes))
    hub.publish_header(recipe["head"], *header_and_size("PQ2_0", "both", Q8_0, header_bytes), tag="1" * 64)


class Machine:
    """32 GiB of memory, a large disk, Linux, and no GPU until it is given one."""

    def __init__(self, patch):
        self._patch, self.devices, self.broken = patch, [], set()
        patch.setattr(system, "available_memory_bytes", lambda: 32 * GIB)
        patch.setattr(system, "pages_vram", lambda: False)
        patch.setattr("shutil.disk_usage", lambda _: Mock(free=100 * GIB))
        patch.setattr(select, "open_cuda", Mock(side_effect=DeviceError("no NVIDIA driver is installed")))
        patch.setattr(opencl, "list_devices", list)
        patch.setattr(GpuBackend, "build_every_kernel", lambda _: None)
        patch.setattr(check, "kernel_errors", lambda backend, _: {"product": float(backend.name in self.broken)})

    def add_card(self, free_gib, api="cuda", **others):
        info = replace(card(89 if api == "cuda" else 0), name="a card", memory_bytes=int(free_gib * GIB), **others)
        self.devices.append(device := Mock(info=info))
        if api == "cuda":
            self._patch.setattr(select, "open_cuda", lambda *_: device)
        else:
            self._patch.setattr(select, "open_opencl", lambda *_: device)


@pytest.fixture
def machine(hub, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "ggtool")
    model = PUBLISHED["bonsai-2.5"]
    hub.publish_header(model.source, header_and_size("PTQ1_0", "both", Q4_0)[0], model.blob.n_bytes, model.blob.etag)
    return Machine(monkeypatch)


def sizes(settings):
    return settings.ctx_size, settings.cache_type_k, settings.cache_type_v, settings.ubatch_size


@pytest.mark.parametrize(
    ("free_gib", "is_windows", "recipe"),
    [
        (10.75, False, "12gb-262k"),
        (10.75, True, "12gb-262k"),
        (14.75, False, "16gb-262k"),
        (22.75, False, "24gb-262k"),
    ],
)
def test_each_card_with_a_desktop_on_it_gets_its_recipe(machine, monkeypatch, caplog, free_gib, is_windows, recipe):
    machine.add_card(free_gib)
    monkeypatch.setattr(system, "pages_vram", lambda: is_windows)
    settings = choose_recipe({})
    assert sizes(settings) == sizes(resolve_settings(recipe, {}))
    assert (settings.backend, settings.model, settings.vram) == ("auto", PUBLISHED["bonsai-2.5"].source, None)
    assert f"chose {recipe} on cuda: a card has {free_gib:.2f} GiB free; it keeps " in caplog.text
    assert machine.devices[0].close.called


def planned(free_gib, reserve_gib, **flags):
    sizes = {"vram_free": int(free_gib * GIB), "vram_reserve": int(reserve_gib * GIB), "backend": "cuda"}
    return describe_plan(choose_recipe(sizes | flags, only_plans=True))


def test_a_12_gb_card_on_windows_keeps_its_window_and_q4_0_and_is_told_where_decoding_slows(machine, caplog):
    plan = planned(10.75, 1)
    assert (plan["n_ctx"], plan["cache_type_k"], plan["cache_type_v"]) == (262_144, "q4_0", "q4_0")
    assert 196_608 <= plan["kv_vram_cells"] < 262_144
    assert f"q4_0 keys and q4_0 values, and decoding slows from position {plan['kv_vram_cells']:,}" in caplog.text


def test_under_wsl2_the_slow_tier_stays_within_what_can_be_pinned(machine, monkeypatch, caplog):
    monkeypatch.setattr(system, "is_wsl", lambda: True)
    plan = planned(10.75, 1)
    assert plan["cache_type_k"] == "q4_0" and plan["n_ctx"] > 220_000 and plan["host_bytes"] - (512 << 20) < 0.9e9
    assert "12gb-262k has no room for 90% of its own" in caplog.text


def test_a_smaller_card_gets_a_shorter_window_and_never_coarser_keys(machine):
    least, middle = planned(7.2, 1), planned(9, 1)
    assert least["cache_type_k"] == middle["cache_type_k"] == "q4_0"
    assert least["n_ctx"] == 32_768 > least["kv_vram_cells"] / 0.75
    assert 65_536 < middle["n_ctx"] < 262_144 and 0.75 <= middle["kv_vram_cells"] / middle["n_ctx"] < 0.78
    assert planned(8, 1, ctx_size=200_000)["n_ctx"] == 200_000


def test_plan_prints_the_cache_types_and_where_decoding_slows():
    shown = ggtool("plan", TRUNK, "--backend", "cpu", "-c", 512, "-ctk", "q8_0", "--kv-vram-cells", 64).stdout
    assert "the cache has q8_0 keys and f16 values, and decoding slows from position 64\n" in shown


def test_no_gpu_or_one_that_is_too_small_leaves_the_cpu(machine, caplog):
    assert sizes(settings := choose_recipe({})) == sizes(resolve_settings("cpu", {})) and settings.backend == "cpu"
    assert "chose cpu on cpu: not cuda: no NVIDIA driver is installed; not opencl: no OpenCL driver" in caplog.text
    machine.add_card(5.5)
    assert choose_recipe({}) == settings
    assert re.search(r"chose cpu on cpu: not cuda: with 8gb it needs 6\.\d+ GiB of VRAM, and has 5.50", caplog.text)


def test_after_a_failed_check_the_recipe_is_chosen_for_the_next_back_end(machine, caplog):
    machine.add_card(23)
    machine.add_card(15, "opencl")
    machine.broken = {"cuda"}
    assert (settings := choose_recipe({})).backend == "auto" and settings.cache_type_k == "q8_0"
    assert "cuda failed its start-up check, so the next back end is tried: cuda (a card) computes wrong" in caplog.text
    assert "chose 16gb-262k on opencl: not cuda: it failed its start-up check;" in caplog.text
    with pytest.raises(DeviceError, match="computes wrongly"):
        choose_recipe({"backend": "cuda"})


def test_unified_memory_is_not_filled(machine):
    machine.add_card(30, "opencl", is_unified=True)
    assert sizes(choose_recipe({})) == sizes(resolve_settings("12gb-262k", {}))  # 24gb-262k would fit in the 32 GiB


def test_flags_win_and_the_choice_allows_for_them(hub, machine):
    machine.add_card(11)
    assert sizes(choose_recipe({"ctx_size": 32768})) == (32768, "f16", "f16", None)
    assert choose_recipe({"n_gpu_layers": 0}).backend == "cpu"
    hub.n_requests = 0
    other = choose_recipe({"model": str(TRUNK)})
    assert (other.ctx_size, other.head, other.fallback_card, hub.n_requests) == (4096, None, "none", 0)


def test_bonsai_2_gets_one_graft_whatever_is_chosen_and_then_needs_no_network(hub, machine, grafted):
    keys = load_recipe("cpu").settings
    for source, path in ((keys["model"], TRUNK), (keys["head"], grafted)):
        hub.publish_header(source, path.read_bytes(), path.stat().st_size, sha256(path))
    flags = {"model": keys["model"], "repack_cache": "off"}
    first = prepare_files(choose_recipe(flags)).model
    clean_cache(["hub"])
    machine.add_card(23)
    hub.n_requests = 0
    assert prepare_files(choose_recipe(flags)).model.path == first.path and hub.n_requests == 0
    assert first.tensors["blk.4.ffn_up.weight"].type == Q4_0


def test_a_recipe_that_cannot_fit_is_refused_from_the_headers_with_the_nearest_that_would(hub, machine):
    publish_bonsai_2(hub, REAL_HEADER_BYTES)
    machine.add_card(7)
    with pytest.raises(DoesNotFitError, match=r"^try `--recipe 8gb`, the nearest .* of VRAM, and has 7\.00 GiB"):
        prepare_files(resolve_settings("24gb-262k", {}))
    assert 2 * REAL_HEADER_BYTES - 4096 < hub.bytes_sent < 32_000_000 and not entries("models")


def test_a_failed_check_is_found_before_the_download(hub, machine):
    hub.publish("me/tiny", TRUNK)
    machine.add_card(23)
    machine.broken = {"cuda"}
    settings = resolve_settings(None, {"model": "hf:me/tiny"})
    assert with_checked_steps(find_files(settings)).steps[-1].action == "repack for the cpu"
    with pytest.raises(DeviceError, match="computes wrongly"):
        prepare_files(replace(settings, backend="cuda"))
    assert hub.bytes_sent < 60_000


def test_a_machine_with_no_gpu_can_prepare_for_one_but_not_serve_on_it(hub, machine, monkeypatch):
    hub.publish("me/tiny", TRUNK)
    settings = resolve_settings(None, {"model": "hf:me/tiny", "backend": "cuda"})
    with pytest.raises(DeviceError, match="--backend cuda: no NVIDIA driver"):
        prepare_files(settings)
    with pytest.raises(DoesNotFitError, match="does not fit on cuda"):
        with_checked_steps(find_files(replace(settings, vram=1 << 20, ctx_size=64, spec_type="none")), True)
    assert hub.bytes_sent < 60_000
    assert run_steps(with_checked_steps(find_files(settings), is_for_later=True)).model.path.exists()
