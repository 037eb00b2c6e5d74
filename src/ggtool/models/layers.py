"""The blocks that every supported architecture is built from."""

from ggtool.backends import ops
from ggtool.backends.ops import Buffer
from ggtool.backends.recent_ring import recent_shape
from ggtool.errors import GgtoolError
from ggtool.models.batch import Capacity
from ggtool.models.recorder import Recorder
from ggtool.rounding import round_up


def kv_cache(r: Recorder, capacity: Capacity, window: int) -> ops.KvCache:
    heads = r.arch.attention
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
        n_cells = vram_cells = ring_cells
    else:
        n_cells = capacity.n_positions
        vram_cells = n_cells if capacity.vram_cells is None else min(n_cells, capacity.vram_cells)
    types = (capacity.key_type, capacity.value_type)
    return r.backend.kv_cache(ops.KvShape(*types, *sizes, n_cells, vram_cells, window, capacity.may_share_range))


def recent_ring(r: Recorder, cache: ops.KvCache) -> ops.KvCache | None:
    """Return a ring for the cache's latest positions, if its types need one."""
    shape = recent_shape(cache.shape, max(r.capacity.max_rows, r.capacity.max_logged))
    return r.backend.kv_cache(shape) if shape else None


def store_kv(
    r: Recorder, block: str, cache: ops.KvCache, q: Buffer, k: Buffer, v: Buffer, recent: ops.KvCache | None = None
) -> Buffer:
    """Record the write to the cache, and return the queries."""
    w, batch, heads = r.weights, r.batch, r.arch.attention
    queries = r.scratch("mixed", q.shape[1] // (1 + heads.gated))
    r.ops.append(
        ops.StoreKv(
            batch.n_rows, batch.positions, batch.slots, q, k, v,
            q_norm=w.optional_vector(block + "attn_q_norm.weight"),
            k_norm=w.optional_vector(block + "attn_k_norm.weight"),
            eps=r.arch.norm_eps,
            turns=w.rope_turns,
            pairs=r.arch.rope.pairs,
            gated=heads.gated,
            cache=cache,
            queries=queries,
            places=batch.images.places if batch.images else None,
            axes=w.rope_axes if batch.images else None,
            recent=recent,
        )
    )  # fmt: skip
    return queries


def attend(
    r: Recorder,
    block: str,
    cache: ops.KvCache,
    x: Buffer,
    norm: Buffer | None,
    lasts: Buffer | None = None,
    recent: ops.KvCache | None = None,
) -> Buffer:
    """Record attention, up to its output matrix. Its result replaces the queries, which saves scratch."""
    batch, (q, k, v) = r.batch, r.project(x, norm, block, "attn_q", "attn_k", "attn_v")
    queries, gates = store_kv(r, block, cache, q, k, v, recent), q if r.arch.attention.gated else None
    rows = (batch.n_rows, batch.positions, batch.slots)
    r.ops.append(ops.Attention(*rows, queries, gates, cache, queries, lasts, recent))
    return queries


def attention(r: Recorder, x: Buffer, block: str, cache: ops.KvCache, recent: ops.KvCache | None = None) -> None:
    """Record attention that adds to the residual `x`, as `delta_net` and `feed_forward` do."""
    mixed = attend(r, block, cache, x, r.weights.vector(block + "attn_norm.weight"), recent=recent)
    r.add_projection(x, block + "attn_output.weight", mixed)


def delta_net(r: Recorder, x: Buffer, block: str) -> ops.RecurrentState:
    w, batch, shape = r.weights, r.batch, r.arch.delta_net
    assert shape is not None
    norm = w.vector(block + "attn_norm.weight")
    qkv, z, alpha, beta = r.project(x, norm, block, "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
    mixed = r.scratch("mixed", shape.n_values)
    state = r.backend.recurrent_state(shape, r.capacity.n_slots, r.capacity.max_logged)
    r.ops.append(
        ops.DeltaNet(
            batch.n_rows, batch.n_spans, batch.spans, batch.positions, qkv, z, alpha, beta,
            conv=w.transposed(block + "ssm_conv1d.weight"),
            a=w.vector(block + "ssm_a"),
            dt_bias=w.vector(block + "ssm_dt.bias"),
            norm=w.vector(block + "ssm_norm.weight"),
            eps=r.arch.norm_eps,
            state=state,
            out=mixed,
        )
    )  # fmt: skip
    r.add_projection(x, block + "ssm_out.weight", mixed)
    return state


def gated_units(r: Recorder, block: str, x: Buffer, norm: Buffer | None) -> Buffer:
    """Record the feed-forward network, up to its output matrix."""
    linears = [r.weights.linear(block + "ffn_gate.weight"), r.weights.linear(block + "ffn_up.weight")]
    gate, up = r.prepare(x, norm, linears, r.batch.n_rows)
    inner = r.scratch("inner", r.arch.ffn_width)
    r.ops.append(ops.SwiGlu(r.batch.n_rows, gate, up, inner))
    return inner


def feed_forward(r: Recorder, x: Buffer, block: str) -> None:
    inner = gated_units(r, block, x, r.weights.vector(f"{block}{r.arch.family.ffn_norm}.weight"))
    r.add_projection(x, block + "ffn_down.weight", inner)
