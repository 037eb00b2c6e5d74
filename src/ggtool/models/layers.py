"""The blocks that every supported architecture is built from. Each adds its result to the residual `x`."""

from ggtool.backends import ops
from ggtool.backends.ops import Buffer
from ggtool.errors import GgtoolError
from ggtool.models.recorder import Recorder
from ggtool.rounding import round_up


def _kv_cache(r: Recorder, window: int) -> ops.KvCache:
    heads, capacity = r.arch.attention, r.capacity
    for kind in (capacity.key_type, capacity.value_type):
        if heads.head_size % kind.block_weights:
            raise GgtoolError(
                f"a {kind.name.lower()} cache needs heads that are a multiple of {kind.block_weights} wide, "
                f"and this model's are {heads.head_size}; use f16"
            )
    sizes = (capacity.n_slots, capacity.n_positions, heads.n_kv_heads, heads.head_size)
    # A ring holds the window, a whole batch, and rejected drafts beyond that.
    ring_cells = round_up(window + capacity.max_rows + capacity.max_logged, 128)
    if window and ring_cells < capacity.n_positions:
        n_cells = n_fast = ring_cells
    else:
        n_cells = capacity.n_positions
        n_fast = n_cells if capacity.n_fast is None else min(n_cells, capacity.n_fast)
    return r.backend.kv_cache(ops.KvShape(capacity.key_type, capacity.value_type, *sizes, n_cells, n_fast, window))


def attention(r: Recorder, x: Buffer, block: str, window: int = 0) -> None:
    w, batch, heads = r.weights, r.batch, r.arch.attention
    q, k, v = r.project(x, w.vector(block + "attn_norm.weight"), block, "attn_q", "attn_k", "attn_v")
    queries, mixed = (r.scratch(name, heads.n_heads * heads.head_size) for name in ("queries", "mixed"))
    cache = _kv_cache(r, window)
    rows = (batch.n_rows, batch.positions, batch.slots)
    r.ops.append(
        ops.StoreKv(
            *rows, q, k, v,
            q_norm=w.optional_vector(block + "attn_q_norm.weight"),
            k_norm=w.optional_vector(block + "attn_k_norm.weight"),
            eps=r.arch.norm_eps,
            turns=w.rope_turns,
            pairs=r.arch.rope.pairs,
            gated=heads.gated,
            cache=cache,
            queries=queries,
        )
    )  # fmt: skip
    r.ops.append(ops.Attention(*rows, queries, q if heads.gated else None, cache, mixed))
    r.add_projection(x, block + "attn_output.weight", mixed)


def delta_net(r: Recorder, x: Buffer, block: str) -> None:
    w, batch, shape = r.weights, r.batch, r.arch.delta_net
    assert shape is not None
    norm = w.vector(block + "attn_norm.weight")
    qkv, z, alpha, beta = r.project(x, norm, block, "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
    mixed = r.scratch("mixed", shape.n_values)
    r.ops.append(
        ops.DeltaNet(
            batch.n_rows, batch.n_spans, batch.spans, batch.positions, qkv, z, alpha, beta,
            conv=w.transposed(block + "ssm_conv1d.weight"),
            a=w.vector(block + "ssm_a"),
            dt_bias=w.vector(block + "ssm_dt.bias"),
            norm=w.vector(block + "ssm_norm.weight"),
            eps=r.arch.norm_eps,
            state=r.backend.recurrent_state(shape, r.capacity.n_slots, r.capacity.max_logged),
            out=mixed,
        )
    )  # fmt: skip
    r.add_projection(x, block + "ssm_out.weight", mixed)


def feed_forward(r: Recorder, x: Buffer, block: str) -> None:
    w, n_rows = r.weights, r.batch.n_rows
    linears = [w.linear(block + "ffn_gate.weight"), w.linear(block + "ffn_up.weight")]
    gate, up = r.prepare(x, w.vector(f"{block}{r.arch.ffn_norm}.weight"), linears, n_rows)
    inner = r.scratch("inner", r.arch.ffn_width)
    r.ops.append(ops.SwiGlu(n_rows, gate, up, inner))
    r.add_projection(x, block + "ffn_down.weight", inner)
