"""What the 27B's programs become on a GPU: how many launches, and how wide."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from support.backends import card, flagship

from ggtool.backends import ops
from ggtool.backends.gpu.arguments import values_of
from ggtool.backends.gpu.device import GRAPH_BYTES_PER_LAUNCH, Launch
from ggtool.backends.gpu.lowering import attention, choose
from ggtool.backends.gpu.lowering.fusion import Preparation, Recurrence, fuse
from ggtool.models import layers

TRUNK, CHOICE = flagship("cuda").programs[:2]


def launches(arch, width, depth):
    """Of the trunk's pass and of its token choice."""
    programs = flagship(card(arch).api).programs[:2]
    steps = [step for program in programs for step in program.steps_at(card(arch), width, depth)]
    return [step for step in steps if isinstance(step, Launch)]


def reads_ring(launch):
    return launch.kernel == "attention" and launch.arguments.reach == attention.Reach.RECENT_POSITIONS


def count(*options):
    script = "import runpy, sys; sys.modules['cuda'] = None; runpy.run_path('gpu.py', run_name='__main__')"
    command, folder = [sys.executable, "-c", script, "--count", "--quick", *options], Path(__file__).parents[2]
    return json.loads(subprocess.run(command, cwd=folder / "benchmarks", stdout=subprocess.PIPE, check=True).stdout)


def test_the_count_needs_no_cuda_and_meets_its_limits(tmp_path):
    counts = count("--folder", tmp_path, "--cases")
    assert counts["launches_per_pass"] == len(launches(89, 1, 1024)) <= 636
    assert counts["waits_per_round"] <= 1.1 and counts["drafts_per_round"] == 3 and "host_us_per_round" in counts


@pytest.mark.slow
def test_real_traffic_records_no_graph(tmp_path):
    traffic = count("--folder", tmp_path, "--layers", "4", "--cases", "chat", "tool_call", "dflash", "slots")["traffic"]
    assert list(traffic) == ["chat", "tool_call", "dflash", "slots"]
    assert all(case["recordings"] == 0 and case["rounds"] > 10 for case in traffic.values())


def bytes_read(launch, depth):
    """A bound for one row, from the launch's arguments: all of each weight, and a row of each buffer of rows."""
    row_bytes = {
        operand.handle.region: 4 * operand.shape[1]
        for op in TRUNK.ops + CHOICE.ops
        for operand in vars(op).values()
        if isinstance(operand, ops.Buffer) and len(operand.shape) == 2
    }
    own = launch.arguments
    if launch.kernel == "choose":  # the survey, and a slice for each of the recipe's 20 candidates, twice over
        return own.slices.n_bytes // CHOICE.ops[0].logits.shape[0] + 2 * 20 * 4 * choose.SLICE_TOKENS
    if launch.kernel == "attention":
        return own.cache.fast.n_bytes // own.cache.vram_cells * (own.window or depth)
    if launch.kernel == "attention_finish":
        return own.n_heads * own.n_parts * 4 * 256
    regions = {view.region for field, view in values_of(own) if view and field.c_type.startswith("const")}
    if launch.kernel == "embed":
        row_bytes[own.table] = own.table.n_bytes // (248_320 // 16)  # one panel
    return sum(row_bytes.get(region, region.n_bytes) for region in regions)


@pytest.mark.parametrize("depth", [1024, 32_768, 262_144])
def test_no_launch_of_a_decode_pass_reads_much_with_few_groups(depth):
    """On sm_90, whose groups all do work: before it, some only prefetch."""
    narrow = [
        launch for launch in launches(90, 1, depth) if launch.groups[0] * launch.groups[1] * launch.groups[2] < 64
    ]
    others = [launch for launch in narrow if not reads_ring(launch)]
    assert {launch.kernel for launch in others} == {"embed", "prepare", "store_kv", "copy_rows", "choose"}
    assert max(bytes_read(launch, depth) for launch in others) <= 256_000
    assert max(bytes_read(launch, depth) for launch in narrow if reads_ring(launch)) <= 420_000


@pytest.mark.parametrize(("width", "depth"), [(1, 1024), (4, 262_144), (64, 262_144), (512, 262_144)])
def test_the_recent_ring_takes_one_launch_a_layer_at_any_width_and_depth(width, depth):
    assert sum(map(reads_ring, launches(89, width, depth))) == 16


def test_the_recent_ring_adds_under_40_mb(monkeypatch):
    with_ring = flagship("cuda").ledger
    monkeypatch.setattr(layers, "recent_ring", lambda *_: None)
    assert 26e6 < with_ring.total() - flagship.__wrapped__("cuda").ledger.total() < 40e6


def test_a_deep_prefill_takes_few_launches_each_of_bounded_work():
    own = [launch for launch in launches(89, 512, 262_144) if launch.kernel == "attention" and not reads_ring(launch)]
    widths = attention._Family(TRUNK._attentions[0].cache.shape, on_matrix_units=True).split_widths(262_144)
    runs = [widths[launch.arguments.first_split :][: launch.arguments.n_splits] for launch in own]
    assert len(own) <= 16 * 4 and sum(map(sum, runs)) == 16 * 262_144
    assert max(map(sum, runs)) * 512 * 24 * 256 * 2 <= attention.MAX_LAUNCH_WORK


@pytest.mark.parametrize(("n_slots", "n_graphs"), [(1, 7), (4, 11), (64, 17)])
def test_graphs_are_few_and_the_plan_counts_their_launches(n_slots, n_graphs):
    backend, n_launches = flagship("cuda", n_slots=n_slots), 0
    for program in backend.programs:
        shapes = (program._graph_shape(*key) for key in program.graph_keys)
        n_launches += sum(len(program._steps(card(89), shape, backend.variants)) for shape in shapes)
    assert len(backend.programs[0].graph_keys) == n_graphs
    assert n_launches <= backend.ledger["graphs"] / GRAPH_BYTES_PER_LAUNCH <= 1.2 * n_launches


def test_opencl_fuses_as_cuda_does():
    assert [launch.kernel for launch in launches(0, 1, 1024) if "mat_mul" not in launch.kernel] == [
        launch.kernel for launch in launches(89, 1, 1024) if "mat_mul" not in launch.kernel
    ]
    assert {launch.groups for launch in launches(0, 1, 1024) if launch.kernel == "delta_net"} == {(192, 1, 1)}


def test_each_prepare_prefetches_the_matrix_after_it_only_where_launches_cannot_overlap():
    steps = launches(89, 4, 1024)
    pairs = [(a, b) for a, b in pairwise(steps) if b.kernel == "mat_mul_narrow"]
    assert len(pairs) == 4 * 64 + 1 and all(
        vars(a.arguments.ahead) == vars(b.arguments.first.weights) for a, b in pairs
    )
    assert not any(launch.arguments.ahead for launch in launches(90, 4, 1024) if launch.kernel == "prepare")


def test_ops_are_not_fused_when_a_later_one_needs_what_they_hand_over():
    _, kept, plain, multiply, recur, prepare = TRUNK.ops[:6]
    gates = replace(multiply, products=multiply.products[2:], outs=multiply.outs[2:])

    def kinds(*program):
        return [type(node) for node in fuse(program)]

    assert kinds(kept, plain, multiply) == [Preparation, ops.MatMul]
    assert kinds(kept, plain, multiply, gates) == [Preparation, Preparation, ops.MatMul, ops.MatMul]
    assert kinds(kept, replace(plain, eps=1), multiply) == [Preparation, Preparation, ops.MatMul]
    assert kinds(recur, prepare) == [Recurrence, Preparation]
    assert kinds(recur, prepare, prepare) == [ops.DeltaNet, Preparation, Preparation]
