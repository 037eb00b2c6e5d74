"""The CUDA host code against the fake driver: its rules, its failures, and what is left afterwards."""

import itertools
import re
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import fake_cuda
import numpy as np
import openai
import pytest
from support import processes
from support.backends import fake_driver
from support.chats import user
from support.engines import generate_together
from support.files import TRUNK
from support.flagship import write_flagship_header
from support.products import int8_exact, multiply, random_matrix
from support.scripted import threaded_server

from ggtool import system
from ggtool.backends import check, extents
from ggtool.backends.gpu import backend as gpu_backend
from ggtool.backends.gpu import program
from ggtool.backends.gpu.device import Arrival, Copy, DeviceError
from ggtool.backends.gpu.layouts import weight_layout
from ggtool.backends.gpu.lowering import staging
from ggtool.backends.ops import Embed
from ggtool.backends.select import open_target
from ggtool.cli.plan import describe_plan
from ggtool.engine import loading
from ggtool.engine.build.assembly import assemble
from ggtool.engine.build.plan import plan_memory
from ggtool.engine.request import Request
from ggtool.engine.settings import EngineSettings, Sampling
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import F16, PTQ1_0, Q2_0, Q4_0
from ggtool.recipe.files import resolve_settings
from ggtool.recipe.schema import Settings
from ggtool.recipe.values import TYPES, parse_value
from ggtool.server.pool import host

TIERED = EngineSettings(backend="cuda", n_ctx=4096, kv_vram_cells=2, prefill_rows=4)


@pytest.fixture
def driver():
    """Afterwards no rule may have been broken, and nothing more may be alive than before."""
    driver = fake_driver()
    driver.reset()
    before = driver["alive"], driver["device_bytes"], driver["host_bytes"]
    yield driver
    n_violations, after = driver["violations"], (driver["alive"], driver["device_bytes"], driver["host_bytes"])
    driver.reset()
    assert (n_violations, after) == (0, before)


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the comparison at start, which is slow on fibers."""
    monkeypatch.setattr(check, "kernel_errors", lambda backend, coverage: {})


def complete(path, settings, n_tokens=2, inspect=lambda engine: None):
    target = open_target(settings.backend)
    try:
        engine = loading.load_engine(read_gguf(path), settings, target)
        tokens = [
            event.id for event in list(engine.generate(Request([1, 2, 3], Sampling(temperature=0), n_tokens)))[:-1]
        ]
        inspect(engine)
        return tokens
    finally:
        target.close()


def test_the_fake_enforces_the_documented_rules(driver):
    from ggtool.backends.cuda.driver import call, cu
    from ggtool.backends.cuda.tiers import _properties

    target, page = open_target("cuda"), 2 << 20
    stream, on_device = target.device._stream, _properties(cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0)
    start, handle = (
        int(call(cu.cuMemAddressReserve, 3 * page, page, 0, 0)),
        call(cu.cuMemCreate, 2 * page, on_device, 0),
    )
    access = cu.CUmemAccessDesc()
    access.location.type, access.flags = (
        on_device.location.type,
        cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    )

    def refused(*invocation):
        with pytest.raises(DeviceError, match="CUDA_ERROR_INVALID_VALUE"):
            call(*invocation)

    refused(cu.cuMemCreate, page + 4096, on_device, 0)
    refused(cu.cuMemMap, start + 4096, 2 * page, 0, handle, 0)
    refused(cu.cuMemMap, start, page, page, handle, 0)
    call(cu.cuMemMap, start, 2 * page, 0, handle, 0)
    refused(cu.cuMemsetD8Async, start, 0, 1, stream)
    refused(cu.cuMemSetAccess, start, 3 * page, [access], 1)
    refused(cu.cuMemUnmap, start, page)
    refused(cu.cuMemAddressFree, start, 3 * page)
    call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    refused(cu.cuMemAlloc, 256)
    refused(cu.cuStreamSynchronize, stream)
    refused(cu.cuMemSetAccess, start, 2 * page, [access], 1)
    call(cu.cuGraphDestroy, call(cu.cuStreamEndCapture, stream))
    for invocation in (
        (cu.cuMemUnmap, start, 2 * page),
        (cu.cuMemRelease, handle),
        (cu.cuMemAddressFree, start, 3 * page),
    ):
        call(*invocation)
    target.close()
    assert driver["violations"] == 10
    driver.set(violations=0)


@pytest.mark.parametrize("has_host_pages", [1, 0])
def test_a_failure_at_each_allocation_is_overcome_or_a_clear_error_and_leaks_nothing(driver, unchecked, has_host_pages):
    driver.set(host_vmm=has_host_pages, numa_vmm=0)
    alive, expected = driver["alive"], complete(TRUNK, TIERED, 1)
    n_calls, n_overcome = driver["fallible_calls"], 0
    n_graphs = driver["graphs_made"]  # they come last, and all fail alike
    for failing in (*range(1, n_calls - n_graphs + 2), n_calls):
        driver.set(fallible_calls=0, fail_at=failing)
        try:
            assert complete(TRUNK, TIERED, 1) == expected
            n_overcome += 1
        except DeviceError as error:
            assert re.search(r"CUDA's cu\w+ failed with CUDA_ERROR_OUT_OF_MEMORY", str(error))
        assert driver["alive"] == alive, failing
    # The embedding, six calls for each layer's range, and the event of the probe's copy.
    assert n_overcome == 1 + has_host_pages * (2 * 6 + 1) < n_calls - 20


@pytest.mark.parametrize(
    ("recipe", "free", "reserve", "vram_cells"),
    [
        ("12gb-262k", "10.75GiB", "256MiB", 262_144),
        ("12gb-262k", "10.75GiB", "1GiB", 200_000),
        ("12gb-262k-q3", "10.75GiB", "1GiB", 262_144),
        ("8gb", "7GiB", "256MiB", 32_768),
        ("8gb-128k", "7GiB", "256MiB", 32_768),
    ],
)
def test_the_27b_fits_beside_a_desktop_and_takes_what_was_planned(driver, tmp_path, recipe, free, reserve, vram_cells):
    path = write_flagship_header(tmp_path / "27b.gguf", head_type=Q4_0)
    flags = {"model": str(path), "backend": "cuda", "vram_reserve": parse_value(TYPES["vram_reserve"], reserve)}
    n_free, before = parse_value(TYPES["vram_free"], free), driver["device_bytes"]
    told = describe_plan(resolve_settings(recipe, flags | {"vram_free": n_free}))
    assert told["kv_vram_cells"] >= vram_cells and told["device_bytes"] <= n_free

    driver.set(hollow=1, total_bytes=before + n_free)
    file, target, host_before = read_gguf(path, header_only=True), open_target("cuda"), driver["host_bytes"]
    plan, backend = plan_memory(file, resolve_settings(recipe, flags).engine(), target), target.backend()
    assemble(file, backend, plan.layout)
    target.device.allocate([*backend._regions, backend._inputs.region], backend._tiers)
    taken = driver["device_bytes"] - before, driver["host_bytes"] - host_before
    target.close()
    assert (plan.kv_vram_cells, plan.layout.drafts["draft-mtp"]) == (told["kv_vram_cells"], 8)
    n_allowed = told["items"]["reserve"] + told["items"]["graphs"]
    assert taken == (told["device_bytes"] - n_allowed, told["host_bytes"] - (512 << 20))


@pytest.mark.parametrize(("nvml_free", "expected"), [(3 << 30, 3 << 30), (None, 12 << 30)])
def test_windows_takes_the_free_memory_from_nvml(driver, monkeypatch, caplog, nvml_free, expected):
    from cuda.bindings import nvml

    monkeypatch.setattr(system, "pages_vram", lambda: True)
    if nvml_free:  # else the real bindings find no library
        monkeypatch.setattr(nvml, "init_v2", lambda: None)
        monkeypatch.setattr(nvml, "shutdown", lambda: None)
        monkeypatch.setattr(nvml, "device_get_handle_by_pci_bus_id_v2", {"0000:2B:00.0": 7}.get)
        monkeypatch.setattr(nvml, "device_get_memory_info_v2", {7: SimpleNamespace(free=nvml_free)}.get)
    driver.set(total_bytes=driver["device_bytes"] + (12 << 30))
    target = open_target("cuda")
    plan = plan_memory(read_gguf(TRUNK), TIERED, target)
    target.close()
    assert (plan.budget.device_bytes, plan.items["reserve"]) == (expected, 1 << 30)
    assert ("pass --vram-free" in caplog.text) == (nvml_free is None)


@pytest.mark.parametrize("vram_cells", [None, 0, 2100])
def test_the_plan_is_what_the_driver_hands_out(driver, unchecked, grafted, vram_cells):
    before, host_before = driver["device_bytes"], driver["host_bytes"]

    def compare(engine):
        generate_together(engine, [Request(list(range(12)), max_tokens=0, scores_prompt=True)])  # which takes no more
        plan = engine.plan
        assert driver["device_bytes"] - before == plan.device_bytes - plan.items["reserve"] - plan.items["graphs"]
        assert driver["host_bytes"] - host_before == plan.host_bytes - (512 << 20) > 0

    complete(grafted, replace(TIERED, kv_vram_cells=vram_cells, draft_window=256, n_slots=2, n_ctx=8192), 4, compare)


def test_decoding_past_the_boundary_stages_the_live_tail_and_reads_back_no_logits(driver, unchecked):
    complete(TRUNK, replace(TIERED, kv_host_memory="pinned"), n_tokens=9)  # so that no copy is a probe
    assert driver["copied_bytes"] == sum(range(1, 10)) * 2 * 1024  # cells of each pass, layers, bytes
    assert driver["downloaded_bytes"] == 9 * 12


def test_requests_record_no_graph_and_changed_variants_leave_none_behind(driver, unchecked, grafted):
    def serve_then_forget(engine):
        n_graphs = sum(len(each.graph_keys) for each in engine.backend.programs)
        generate_together(engine, [Request(list(range(n)), Sampling(seed=n), 3) for n in (1, 70)])
        assert driver["graphs_made"] == len(engine.backend.device._graphs) == n_graphs
        engine.backend.forget_recordings()
        assert not engine.backend.device._graphs

    complete(grafted, replace(TIERED, n_slots=2, kv_vram_cells=64, prefill_rows=70, max_copy=2), 1, serve_then_forget)


def bits_of(path, settings):
    """Of a reply that reads, drafts and writes on both sides of the boundary, and of its saved cache."""
    found = []

    def inspect(engine):
        *tokens, _ = engine.generate(Request([5, 6, 7, 8, 9], Sampling(seed=1), 3, n_probs=4))
        found.extend([tokens, bytes(extents.save(engine.trunk.memory.past(0, range(7))))])

    complete(path, replace(settings, spec_type="draft-mtp", max_draft=1), 1, inspect)
    return found


def test_every_kind_of_host_memory_gives_the_bits_of_a_flat_cache(driver, unchecked, grafted, caplog, monkeypatch):
    caplog.set_level("INFO")
    expected = bits_of(grafted, replace(TIERED, kv_vram_cells=None))
    for knobs, is_plain in (
        ({"arch": 90}, False),
        ({"host_vmm": 0}, False),
        ({"host_vmm": 0, "numa_vmm": 0}, True),
        ({"page_bytes": 4 << 20}, True),
    ):
        driver.reset()
        driver.set(**knobs)
        caplog.clear()
        assert bits_of(grafted, TIERED) == expected and ("plain pinned memory" in caplog.text) == is_plain
    monkeypatch.setattr("ggtool.backends.gpu.backend._MAX_TWICE_STAGED_BYTES", 0)
    assert bits_of(grafted, TIERED) == expected


def test_a_copy_that_mapped_host_pages_do_not_take_leaves_plain_pinned_memory(driver, unchecked, caplog):
    def save_and_restore(engine):
        past = engine.trunk.memory.past(0, range(600))  # its tail is too large for the outbox
        saved.append(bytes(extents.save(past)))
        extents.restore(past, noise := np.random.default_rng(0).integers(256, size=len(saved[-1]), dtype=np.uint8))
        assert bytes(extents.save(past)) == bytes(noise)

    caplog.set_level("INFO")
    saved, copies = [], (fake_cuda.PAGEABLE_UPLOAD, fake_cuda.PINNED_UPLOAD, fake_cuda.DOWNLOAD, fake_cuda.STAGING)
    expected = complete(TRUNK, TIERED, 1, save_and_restore)
    assert "plain pinned" not in caplog.text
    for knob, kind in [
        *itertools.product(("refused_copies", "dropped_copies"), copies),
        ("refused_copies", fake_cuda.MEMSET),
    ]:
        driver.reset()
        driver.set(**{knob: kind})
        caplog.clear()
        assert complete(TRUNK, TIERED, 1, save_and_restore) == expected and saved[-1] == saved[0], (knob, kind)
        assert "plain pinned memory" in caplog.text


def test_pinned_host_memory_maps_no_page_even_for_the_start_up_check(driver, monkeypatch):
    monkeypatch.setattr(check, "_WIDTHS", (70,))  # past the check's own boundary
    monkeypatch.setattr("ggtool.backends.cuda.memory.map_tiers", lambda *_: pytest.fail("pages were mapped"))
    settings = Settings(backend="cuda", ctx_size=128, kv_vram_cells=2, ubatch_size=4, kv_host_memory="pinned")
    assert len(complete(TRUNK, settings.engine())) == 2


def test_no_launch_reorders_a_table_in_host_memory(driver, unchecked, monkeypatch):
    reordered, to_fragments = [], gpu_backend.to_fragments
    monkeypatch.setattr(gpu_backend, "to_fragments", lambda matrix: reordered.append(matrix) or to_fragments(matrix))

    def inspect(engine):
        table = next(op.table for op in engine.backend.programs[0].ops if isinstance(op, Embed))
        assert table.handle.region.on_host and weight_layout(table.spec.type, "cuda").in_fragments

    complete(TRUNK, TIERED, 1, inspect)
    assert reordered and not any(matrix.region.on_host for matrix in reordered)


def test_variants_that_disagree_send_auto_on_and_refuse_a_named_card(driver, unchecked, monkeypatch, tmp_path, caplog):
    def disagreeing(models):
        yield lambda: models.trunk.recorder.backend.variants.pick("tile", [b"right", b"wrong"])

    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    monkeypatch.setattr(gpu_backend, "MIN_TUNED_BYTES", 0)
    monkeypatch.setattr(loading, "_typical_passes", disagreeing)
    with closing(open_target("auto")) as found:  # as `--recipe auto` hands its choice on
        settings = replace(TIERED, backend=found.name_to_reopen, n_threads=1)
    assert loading.load_engine(read_gguf(TRUNK), settings).backend.name != "cuda"
    assert "so the next back end is tried: cuda (Fake GPU) computes wrongly: two variants" in caplog.text
    with pytest.raises(DeviceError, match="two variants of a kernel disagree"):
        loading.load_engine(read_gguf(TRUNK), TIERED)


def test_each_tail_is_copied_while_the_attention_before_it_runs(driver, unchecked):
    def inspect(engine):
        steps = engine.backend.programs[0].current_steps(engine.backend.device.info)
        order.extend(step for step in steps if isinstance(step, Copy | Arrival) or step.kernel == "attention")

    order = []
    complete(TRUNK, TIERED, 1, inspect)
    assert [type(step).__name__[0] for step in order] == list("CCAALAAL")
    assert order[0].target is order[2].target is not order[1].target is order[5].target


@pytest.mark.parametrize("fault", ["rows are stored once", "nothing is awaited until the end"])
def test_the_fake_shows_a_copy_that_is_out_of_order(driver, monkeypatch, fault):
    def late(nodes, lengths):
        return sorted(staging.with_staging(nodes, lengths), key=lambda node: isinstance(node, Arrival))

    if fault == "rows are stored once":
        monkeypatch.setattr(staging, "_into_staging", lambda op: op)
    else:
        monkeypatch.setattr(program, "with_staging", late)
    target, coverage = open_target("cuda"), check.Coverage(frozenset(), frozenset([(F16, F16, 64)]), frozenset(), True)
    assert "attention" in check.disagreement(check.kernel_errors(target.backend(), coverage))
    target.close()


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"pin_limit": 5 << 20}, r"pinned only 4\.2 MB of the 8\.4 MB .* lower -c"),
        ({"arch": 61}, "is sm_61; the kernels need sm_75"),
        ({"driver_version": 12040}, "`cuda12` extra"),
        ({"devices": 0}, "CUDA_ERROR_NO_DEVICE"),
        ({"total_bytes": 256 << 20}, r"needs 0\.2\d GiB of VRAM, and has 0\.2\d GiB"),
    ],
)
def test_a_card_that_cannot_serve_is_refused_at_start(driver, unchecked, knobs, message):
    driver.set(**knobs)
    driver.set(pin_limit=driver["pin_limit"] + driver["host_bytes"])
    with pytest.raises(GgtoolError, match=message):
        complete(TRUNK, TIERED)


def test_unified_memory_is_one_budget_whatever_the_device_reports(driver, unchecked):
    driver.set(integrated=1, total_bytes=256 << 20)

    def inspect(engine):
        assert engine.plan.kv_vram_cells == 4096 and engine.plan.host_bytes > engine.plan.device_bytes > 256 << 20

    complete(TRUNK, replace(TIERED, kv_vram_cells=None), inspect=inspect)


def test_auto_prefers_cuda_and_says_why_when_it_cannot(driver):
    for n_devices, expected in ((1, "found Fake GPU"), (0, "not cuda: CUDA's cuInit failed")):
        driver.set(devices=n_devices)
        target = open_target("auto")
        target.close()
        assert (target.name == "cuda") == bool(n_devices) and target.reason.startswith(expected)


def test_a_wrong_kernel_is_refused_before_it_serves(driver, monkeypatch):
    def image(device, source):
        return driver.image(
            source, device.arch, lambda text: text.replace("prefix - 3 * before", "prefix - 2 * before")
        )

    monkeypatch.setattr("ggtool.backends.cuda.device.CudaDevice._compile", image)
    with pytest.raises(DeviceError, match=r"computes wrongly: 15 of \d+ checks .* PTQ1_0 mat_mul, 130 rows"):
        complete(TRUNK, TIERED)


def test_turing_runs_on_its_smaller_matrix_instructions_and_memory(driver):
    driver.set(arch=75)
    target = open_target("cuda")
    coverage = check.Coverage(frozenset([PTQ1_0, Q2_0]), frozenset([(Q4_0, F16, 256)]), frozenset())
    errors = check.kernel_errors(target.backend(), coverage)
    target.close()
    assert max(errors.values()) < 0.02


def test_overlapped_launches_read_and_write_nothing_too_early(driver, unchecked, grafted):
    settings = replace(
        TIERED, spec_type="draft-mtp", max_draft=1, key_type="q4_0", value_type="q4_0", kv_vram_cells=None
    )
    expected = complete(grafted, settings, 4)
    assert driver["overlapped_launches"] == 0
    driver.set(arch=90)
    assert complete(grafted, settings, 4) == expected
    # The other widths.
    target = open_target("cuda")
    results = check.probe_results(target.backend(), check.Coverage(frozenset([PTQ1_0]), frozenset(), frozenset()))
    assert all(np.isfinite(values).all() for values in results.values())
    target.close()
    assert driver["overlapped_launches"] > 100


@pytest.mark.parametrize(
    ("edit", "rule"),
    [
        ("", "every thread waits for the kernel before it"),
        ("release_next_kernel(); await_inputs();", "a kernel waits before it releases the next"),
        ("args.first.out[0] = 0; await_inputs();", "a kernel writes nothing before it waits"),
        (
            "*(volatile const u32*)args.x; await_inputs();",
            "a kernel reads its predecessor's output only after it waits",
        ),
    ],
)
def test_the_fake_catches_a_kernel_that_runs_ahead_of_its_predecessor(driver, monkeypatch, capfd, tmp_path, edit, rule):
    def image(device, source):
        def change(text):
            wait = "  await_inputs();\n  if (args.releases_early)"
            return text.replace(wait, f"{edit} if (false)").replace("release_next_kernel();\n  BARRIER", "BARRIER")

        return driver.image(source, device.arch, change)

    monkeypatch.setattr("ggtool.backends.cuda.device.CudaDevice._compile", image)
    driver.set(arch=90)
    target = open_target("cuda")
    with pytest.raises(DeviceError):
        multiply(target.backend(), random_matrix(tmp_path, PTQ1_0, 16, 256), int8_exact(1, 256))
    target.close()
    assert driver["violations"] == 1 and rule in capfd.readouterr().err
    driver.set(violations=0)


@pytest.mark.parametrize(("penalty", "n_uploads"), [(0, 6), (1.5, 8)])
def test_a_round_waits_for_its_drafts_and_its_choices_and_takes_few_uploads(
    driver, unchecked, grafted, penalty, n_uploads
):
    def run_rounds(engine):
        job = engine.submit(Request([4, 5], Sampling(seed=1, presence_penalty=penalty), 40), lambda _: None)
        engine.step()
        driver.set(waits=0, uploads=0)
        for _ in range(3):
            engine.step()
        assert (job.timings.n_drafted, driver["waits"], driver["uploads"]) == (9, 3 * 2, 3 * n_uploads)

    complete(grafted, replace(TIERED, spec_type="draft-mtp", max_draft=3), 1, run_rounds)


def test_a_grammar_is_asked_once_a_round_and_while_the_card_works(driver, unchecked, grafted):
    def run_rounds(engine):
        asked = []

        def masks(draft):
            asked.append((len(draft), min(draft, default=0) >= 0, engine.backend.is_busy()))
            return [np.full(16, 2**32 - 1, np.uint32)] * (len(draft) + 1)

        constraint = SimpleNamespace(masks=masks, accept=lambda token: None)
        engine.submit(Request([4, 5], Sampling(seed=1), 40, constraint=constraint), lambda _: None)
        for _ in range(3):
            engine.step()
        assert asked[1:] == [(3, True, True)] * 2

    complete(grafted, replace(TIERED, spec_type="draft-mtp", max_draft=3), 1, run_rounds)


def test_uploads_that_fill_the_outbox_all_arrive(driver):
    target = open_target("cuda")
    backend, rows = target.backend(), np.arange(9 * 60_000, dtype=np.float32).reshape(9, -1)
    buffers = [backend.constant(row) for row in rows]
    backend.load()
    assert all((backend.read(buffer, len(row)) == row).all() for buffer, row in zip(buffers, rows, strict=True))
    target.close()


def test_the_server_drafts_through_a_tool_call_for_the_openai_client(driver, grafted, monkeypatch):
    """The template lists no tools, since a long prompt is slow on fibers."""
    monkeypatch.setenv("PYTHONPATH", f"{fake_cuda.HERE / 'hook'}:{fake_cuda.HERE.parent}")
    monkeypatch.setenv("FAKE_CUDA_FOLDER", str(fake_cuda.folder))
    calls = '{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": {}}{% endfor %}'
    template = f"{{% for m in messages %}}{{{{ m.content }}}}{calls}{{% endfor %}}"
    flags = ("--backend", "cuda", "-c", 256, "--spec-type", "draft-mtp", "--temp", 0, "--chat-template", template)
    with processes.server("-m", grafted, *flags) as http:
        client = openai.OpenAI(base_url=str(http.base_url.join("v1")), api_key="none", max_retries=0)
        tools = [{"type": "function", "function": {"name": "f"}}]
        reply = client.chat.completions.create(model="any", messages=[user("a")], tools=tools, tool_choice="required")
        assert http.get("/props").json()["backend"] == "cuda"
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("f", "{}") and reply.timings["draft_n"] > 20


def test_a_kernel_that_needs_too_much_shared_memory_is_refused(driver, unchecked):
    target = open_target("cuda")
    target.device.info = replace(target.device.info, shared_bytes=4 << 10)
    with pytest.raises(DeviceError, match=r"needs [\d,]+ bytes of shared memory .* has 4,096"):
        loading.load_engine(read_gguf(TRUNK), TIERED, target)


def test_a_lost_device_fails_the_request_and_the_server(driver, unchecked, monkeypatch):
    def host_and_close(parent, host_model=host.host_model):
        """A context belongs to the thread that opened it, and here no exit frees it."""
        with closing(open_target("cuda")) as target:
            monkeypatch.setattr("ggtool.resolve.resolved.open_target", lambda *_: target)
            exit_code = host_model(parent)
            driver.set(lost=0)
        return exit_code

    monkeypatch.setattr(host, "host_model", host_and_close)
    with threaded_server(Settings(model=str(TRUNK), ubatch_size=4)) as http:
        driver.set(lost=1)
        reply = http.post("/completion", json={"prompt": "a"})
        error = http.outcome.exception(timeout=120)
    assert reply.status_code == 503 and "LAUNCH_TIMEOUT" in reply.text
    assert isinstance(error, GgtoolError) and "CUDA_ERROR_LAUNCH_TIMEOUT" in str(error)
