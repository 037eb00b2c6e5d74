"""The CUDA host code against the fake driver: its rules, its failures, and what is left afterwards."""

import sys
import threading
from dataclasses import replace

import fake_cuda
import httpx2
import numpy as np
import openai
import pytest
from support import processes
from support.backends import fake_driver
from support.files import TRUNK
from support.products import int8_exact, multiply, random_matrix

from ggtool.backends import check
from ggtool.backends.gpu import program
from ggtool.backends.gpu.device import DeviceError
from ggtool.backends.select import open_target
from ggtool.engine import loading
from ggtool.engine.request import Request
from ggtool.engine.settings import EngineSettings, Sampling
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import F16, PTQ1_0, Q2_0, Q4_0
from ggtool.recipe.schema import Settings
from ggtool.server import serve
from ggtool.server.app import create_app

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


def test_a_failure_at_each_allocation_is_a_clear_error_and_leaks_nothing(driver, unchecked):
    alive = driver["alive"]
    complete(TRUNK, TIERED)
    n_calls = driver["fallible_calls"]
    assert n_calls > 20
    for failing in range(1, n_calls + 1):
        driver.set(fallible_calls=0, fail_at=failing)
        with pytest.raises(DeviceError, match=r"CUDA's cu\w+ failed with CUDA_ERROR_OUT_OF_MEMORY"):
            complete(TRUNK, TIERED)
        assert driver["alive"] == alive, failing


@pytest.mark.parametrize("vram_cells", [None, 0, 2100])
def test_the_plan_is_what_the_driver_hands_out(driver, unchecked, grafted, vram_cells):
    before = driver["device_bytes"]

    def compare(engine):
        plan = engine.plan
        assert driver["device_bytes"] - before == plan.device_bytes - plan.items["reserve"]
        assert driver["host_bytes"] == plan.host_bytes - (512 << 20)
        assert (driver["host_bytes"] > 0) == (vram_cells is not None)

    complete(grafted, replace(TIERED, kv_vram_cells=vram_cells, draft_window=256, n_slots=2, n_ctx=8192), 4, compare)


def test_steady_decoding_replays_one_graph_stages_the_tail_and_reads_back_no_logits(driver, unchecked):
    complete(TRUNK, TIERED, n_tokens=9)
    assert driver["graphs_made"] == 3  # to reorder the weights, for the prompt, and for every step after it
    assert driver["copied_bytes"] == 9 * 2 * (1024 - 2) * 1024  # passes, layers, cells to the next bucket, bytes
    assert driver["downloaded_bytes"] == 9 * 12


def test_old_graphs_are_destroyed(driver, unchecked, monkeypatch):
    expected = complete(TRUNK, TIERED, 3)
    monkeypatch.setattr(program, "MAX_RECORDINGS", 1)
    assert complete(TRUNK, TIERED, 3, lambda engine: driver.set(kept=len(engine.backend.device._graphs))) == expected
    assert driver["kept"] == 1


def test_a_driver_before_cuda_13_pins_on_a_numa_node(driver, unchecked):
    expected = complete(TRUNK, TIERED)
    driver.set(host_vmm=0)
    assert complete(TRUNK, TIERED) == expected


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"pin_limit": 5 << 20}, r"pinned only 4\.2 MB of the 8\.4 MB .* lower -c"),
        ({"host_vmm": 0, "numa_vmm": 0}, "cannot map host memory"),
        ({"page_bytes": 4 << 20}, "pages of 4,194,304 bytes"),
        ({"arch": 61}, "is sm_61; the kernels need sm_75"),
        ({"driver_version": 12040}, "`cuda12` extra"),
        ({"devices": 0}, "CUDA_ERROR_NO_DEVICE"),
        ({"total_bytes": 1 << 30}, r"needs 1\.0\d GiB of VRAM, and has 1\.00 GiB"),
    ],
)
def test_a_card_that_cannot_serve_is_refused_at_start(driver, unchecked, knobs, message):
    driver.set(**knobs)
    with pytest.raises(GgtoolError, match=message):
        complete(TRUNK, TIERED)


def test_unified_memory_is_one_budget_whatever_the_device_reports(driver, unchecked):
    driver.set(integrated=1, total_bytes=256 << 20)

    def inspect(engine):
        assert engine.plan.kv_vram_cells == 4096 and engine.plan.host_bytes > engine.plan.device_bytes > 1 << 30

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
    with pytest.raises(DeviceError, match=r"computes wrongly: 10 of \d+ checks .* PTQ1_0 mat_mul, 130 rows"):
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


def test_a_round_of_drafts_takes_one_wait_and_an_upload_a_pass(driver, unchecked, grafted):
    def run_rounds(engine):
        job = engine.submit(Request([4, 5], Sampling(seed=1), 40), lambda _: None)
        engine.step()
        driver.set(waits=0, uploads=0)
        for _ in range(3):
            engine.step()
        assert (job.timings.n_drafted, driver["waits"], driver["uploads"]) == (9, 3, 3 * 5)

    complete(grafted, replace(TIERED, spec_type="draft-mtp", max_draft=3), 1, run_rounds)


def test_uploads_that_fill_the_outbox_all_arrive(driver):
    target = open_target("cuda")
    backend, rows = target.backend(), np.arange(9 * 60_000, dtype=np.float32).reshape(9, -1)
    buffers = [backend.constant(row) for row in rows]
    backend.load()
    assert all((backend.read(buffer, len(row)) == row).all() for buffer, row in zip(buffers, rows, strict=True))
    target.close()


def test_the_server_drafts_and_answers_the_openai_client(driver, grafted, monkeypatch):
    monkeypatch.setattr(processes, "COMMAND", [sys.executable, "-m", "fake_cuda", fake_cuda.folder])
    flags = ("--backend", "cuda", "-c", 256, "--spec-type", "draft-mtp", "--temp", 0)
    with processes.server("-m", grafted, *flags, cwd=fake_cuda.HERE.parent) as http:
        client = openai.OpenAI(base_url=str(http.base_url.join("v1")), api_key="none", max_retries=0)
        reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "a"}], max_tokens=8)
        assert http.get("/props").json()["backend"] == "cuda"
    assert reply.usage.completion_tokens == 8 and reply.timings["draft_n"] > 0


def test_a_kernel_that_needs_too_much_shared_memory_is_refused(driver, unchecked):
    target = open_target("cuda")
    target.device.info = replace(target.device.info, shared_bytes=4 << 10)
    with pytest.raises(DeviceError, match=r"needs [\d,]+ bytes of shared memory .* has 4,096"):
        loading.load_engine(read_gguf(TRUNK), TIERED, target)


def test_a_lost_device_fails_the_request_and_the_server(driver, unchecked, monkeypatch):
    target, listener, states, replies = open_target("cuda"), serve.listen("127.0.0.1", 0), [], []
    monkeypatch.setattr(serve, "create_app", lambda state, keys: states.append(state) or create_app(state, keys))
    monkeypatch.setattr(serve, "listen", lambda host, port: listener)
    monkeypatch.setattr(loading, "open_target", lambda name: target)

    def client():
        with httpx2.Client(
            base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=120, trust_env=False
        ) as http:
            while http.get("/health").status_code == 503:
                threading.Event().wait(0.05)
            driver.set(lost=1)
            replies.append(http.post("/completion", json={"prompt": "a"}))

    thread = threading.Thread(target=client)
    thread.start()
    with pytest.raises(DeviceError, match="CUDA_ERROR_LAUNCH_TIMEOUT"):
        serve.serve(Settings(model=str(TRUNK), ubatch_size=4))
    thread.join()
    driver.set(lost=0)
    target.close()
    assert states[0].is_stopping  # which is what makes /health a 503
    assert replies[0].status_code == 503 and "LAUNCH_TIMEOUT" in replies[0].text
