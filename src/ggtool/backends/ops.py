"""The ops that a step program is made of, and the device memory that they work on.

Float buffers are [row, column]. An op's `n_rows` is a buffer that holds the number of live rows,
so one program serves every batch width. N(x; w) is the RMS norm w * x / sqrt(mean(x²) + eps).

A back end may fuse neighbours. So what one op hands to the next alone may never be stored.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ggtool.formats.tensors import TensorSpec, TensorType
from ggtool.weights.architecture import DeltaNetShape

# One sequence's rows in a batch. The first `n_commit` of its logged rows and new rows together
# are folded into the recurrent state; the rest become the log.
SPAN = np.dtype([(name, np.int32) for name in ("slot", "first_row", "n_rows", "n_logged", "n_commit")])
# `position` is that of the token being chosen. With the seed and the token id it fixes the noise.
# `mask` counts the rows of `Choose.masks` from 1, and 0 is none.
CHOICE_SETTINGS = np.dtype(
    [("seed", np.uint64)]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(name, np.int32) for name in ("top_k", "position", "n_top", "first_adjustment", "n_adjustments")]
    + [(name, np.int32) for name in ("mask", "n_proposed")]
)
# Add `bias`; divide by `repeat` if positive, else multiply; subtract `penalty`. One entry a token.
ADJUSTMENT = np.dtype([("token", np.int32), ("bias", np.float32), ("repeat", np.float32), ("penalty", np.float32)])
# `token` is -1 if the logits are not finite or every token is banned.
CHOICE = np.dtype([("token", np.int32), ("logit", np.float32), ("log_sum_exp", np.float32)])
CANDIDATE = np.dtype([("token", np.int32), ("logit", np.float32)])
PROPOSED = np.dtype([("token", np.int32), ("probability", np.float32)])
# Only the host writes buffers of these types, so a back end may size its work from what was written.
INPUT_TYPES = (np.dtype(np.int32), SPAN, CHOICE_SETTINGS)
N_AXES = 3  # of a place in a sequence with images
NO_COLUMN = 2**32 - 1


def as_turns(radians: NDArray[np.floating]) -> NDArray[np.uint64]:
    """Convert radians to the form that `StoreKv` takes: uint64 fractions of a whole turn."""
    return np.asarray(radians / (2 * np.pi) % 1 * 2.0**63, np.uint64) << np.uint64(1)


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array on a back end. `handle`, here and below, belongs to the back end that made the object."""

    shape: tuple[int, ...]
    handle: Any


@dataclass(frozen=True, eq=False)
class Matrix:
    spec: TensorSpec
    handle: Any


@dataclass(frozen=True, eq=False)
class Activations:
    """Rows in the form that a back end multiplies by one family of weight types."""

    n_columns: int
    handle: Any


@dataclass(frozen=True)
class KvShape:
    """The sizes and types of one layer's KV cache.

    Position p of a slot is in cell p % n_cells, and the first `vram_cells` cells are in the fast tier.
    With a `window`, p attends to no position before p + 1 - window. Only then may there be fewer
    cells than positions, and they are a multiple of 128.
    """

    key_type: TensorType
    value_type: TensorType
    n_slots: int
    n_positions: int
    n_heads: int
    head_size: int
    n_cells: int
    vram_cells: int
    window: int = 0
    may_share_range: bool = True  # CUDA may map both tiers in one range of addresses. Else the slow one is pinned apart


@dataclass(frozen=True, eq=False)
class KvCache:
    """One layer's keys and values. Quantized types are stored after a Hadamard transform along the
    head, whose block is the largest power of two that divides the head's size."""

    shape: KvShape
    handle: Any


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """One DeltaNet layer's committed state, convolution window and log, for each slot."""

    shape: DeltaNetShape
    max_logged: int
    handle: Any


@dataclass(frozen=True, eq=False)
class Rotation:
    """x becomes H·(signs * x[order]), with H orthonormal on each `block_size` columns."""

    block_size: int
    signs: Buffer
    order: Buffer | None = None


@dataclass(frozen=True)
class Embed:
    """out = table[tokens], through the inverse of `rotation`.

    A negative token t stands for the one in `choices[~t]`, which the host need not have read, or for 0 if that is -1.
    """

    n_rows: Buffer
    tokens: Buffer
    table: Matrix
    rotation: Rotation | None
    out: Buffer
    choices: Buffer | None = None


@dataclass(frozen=True)
class Norm:
    """out[:, column:] = N(x; weight)."""

    n_rows: Buffer
    x: Buffer
    weight: Buffer
    eps: float
    out: Buffer
    column: int = 0


@dataclass(frozen=True)
class LayerNorm:
    """out = N(x - mean(x); weight) + bias."""

    n_rows: Buffer
    x: Buffer
    weight: Buffer
    bias: Buffer
    eps: float
    out: Buffer


@dataclass(frozen=True)
class Gelu:
    """x = x/2 · (1 + tanh(sqrt(2/π) · (x + 0.044715·x³)))."""

    n_rows: Buffer
    x: Buffer


@dataclass(frozen=True)
class PickColumns:
    """out = scale * x[:, columns], with zeros for NO_COLUMN."""

    n_rows: Buffer
    x: Buffer
    columns: Buffer
    scale: float
    out: Buffer


@dataclass(frozen=True)
class CopyRows:
    """target[target_rows, column:] = source[source_rows]. None counts from 0, and a negative source is zeros."""

    n_rows: Buffer
    source: Buffer
    source_rows: Buffer | None
    target: Buffer
    target_rows: Buffer | None
    column: int = 0


@dataclass(frozen=True)
class Prepare:
    """out = rotation(N(x; norm)). Either step may be absent."""

    n_rows: Buffer
    x: Buffer
    norm: Buffer | None
    eps: float
    rotation: Rotation | None
    out: Activations


@dataclass(frozen=True)
class Product:
    """matrix·x + bias."""

    x: Activations
    matrix: Matrix
    bias: Buffer | None = None


@dataclass(frozen=True)
class MatMul:
    """Up to four products, each stored in its `outs` entry or added to it."""

    n_rows: Buffer
    products: tuple[Product, ...]
    outs: tuple[Buffer, ...]
    accumulate: bool = False


@dataclass(frozen=True)
class SwiGlu:
    """out = silu(gate) * up."""

    n_rows: Buffer
    gate: Product
    up: Product
    out: Buffer


@dataclass(frozen=True)
class StoreKv:
    """Norm and RoPE each head of q and k, and write k and v to the cache.

    `queries` gets q / sqrt(head size), in the basis of the cached keys. If `gated`, each head of
    `q` is followed by its gate. `turns` is each pair's angle for one position, as a uint64
    fraction of a whole turn. With `places`, which is [row, N_AXES], pair i turns by places[axes[i]] and not
    by the position, which then only names the cell. k and v also go to `recent`, a ring of `recent_ring.py`.
    """

    n_rows: Buffer
    positions: Buffer
    slots: Buffer
    q: Buffer
    k: Buffer
    v: Buffer
    q_norm: Buffer | None
    k_norm: Buffer | None
    eps: float
    turns: Buffer
    pairs: Literal["adjacent", "halves"]
    gated: bool
    cache: KvCache
    queries: Buffer
    places: Buffer | None = None
    axes: Buffer | None = None
    recent: KvCache | None = None


@dataclass(frozen=True)
class Attention:
    """Each row attends to its slot's positions up to its own, or up to its entry in `lasts`.

    That is at most 63 further on, and does not fall within a slot. `gates` is the gated q of `StoreKv`.
    `out` may be `queries`.

    With `recent`, the positions from `recent_start` on are read from that ring. Then there are no `lasts`, and `cache`
    has no window.
    """

    n_rows: Buffer
    positions: Buffer
    slots: Buffer
    queries: Buffer
    gates: Buffer | None
    cache: KvCache
    out: Buffer
    lasts: Buffer | None = None
    recent: KvCache | None = None


class FullAttention(Attention):
    """`Attention` in which all rows have one position and one slot, and so see the same keys.

    The cache is F16, with a head for each of the queries' and no window, and nothing optional is given. A back end may
    have a kernel for this case, which rounds in its own way.
    """


@dataclass(frozen=True)
class BlockConv:
    """out[i, c] = Σ_j (base[side, j, c] + extra[i, side, j, group of c]) · x[i - j, c], or added to it.

    The sum takes only the rows of i's own slot. The groups are runs of columns, all of one size.
    """

    n_rows: Buffer
    slots: Buffer
    x: Buffer
    base: Buffer
    extra: Buffer
    side: int
    out: Buffer
    accumulate: bool

    @property
    def n_taps(self) -> int:
        return self.base.shape[1]

    @property
    def n_groups(self) -> int:
        return self.extra.shape[1] // (2 * self.n_taps)


@dataclass(frozen=True)
class DeltaNet:
    """Convolution, recurrence and gated norm. A span at position 0 starts from a zero state.

    `conv` is [tap, channel], oldest tap first.
    """

    n_rows: Buffer
    n_spans: Buffer
    spans: Buffer
    positions: Buffer
    qkv: Buffer
    z: Buffer
    alpha: Buffer
    beta: Buffer
    conv: Buffer
    a: Buffer
    dt_bias: Buffer
    norm: Buffer
    eps: float
    state: RecurrentState
    out: Buffer


@dataclass(frozen=True)
class Choose:
    """Adjust, mask, cut by top-k, top-p and min-p, then draw at the temperature by Gumbel-max.

    Temperature 0 takes the best token, and the lowest id wins a tie. The logits in `choices` and
    `top`, and the log-sum-exp, come before every adjustment. A mask allows token t by bit t % 32
    of word t // 32.

    A row's `proposed` lists a distribution q, and first the token d that was drawn from it. Where p is
    the row's own, d is kept with probability min(1, p(d) / q(d)), or else the draw is from max(0, p - q).

    The rows fill `choices` from the index in `first_choice`, or from 0.
    """

    n_rows: Buffer
    logits: Buffer
    settings: Buffer
    adjustments: Buffer
    choices: Buffer
    top: Buffer
    masks: Buffer
    proposed: Buffer
    first_choice: Buffer | None = None


@dataclass(frozen=True)
class Selector:
    """DFlash2's term for token b after token a, in row i: Σ predecessors[a] · hidden[i] · successors[b]."""

    hidden: Buffer
    predecessors: Matrix
    successors: Matrix


@dataclass(frozen=True)
class Walk:
    """Draw a token for each row of a block in turn, from the candidates that `Choose` has listed in `top`.

    A span is an anchor in `tokens`, and then the rows that have an entry here. A candidate c is the token
    vocabulary[c], or c itself. Its score is its logit, plus the selector's term after the token before it.

    The scores are adjusted, cut and drawn from as in `Choose`, but with no mask. The settings of a span's first row
    hold for all its rows, at consecutive positions. `proposed` gets each candidate's probability in the draw.

    The token replaces the row's entry in `choices`, with its score and the candidates' log-sum-exp before adjustment.
    It is -1 if that entry was, if there is nothing finite to draw, or if the token before it is -1.
    """

    n_rows: Buffer
    n_spans: Buffer
    spans: Buffer
    tokens: Buffer
    top: Buffer
    vocabulary: Buffer | None
    selector: Selector | None
    settings: Buffer
    adjustments: Buffer
    choices: Buffer
    first_choice: Buffer
    proposed: Buffer


Op = (
    Embed | Norm | LayerNorm | Gelu | PickColumns | CopyRows | Prepare | MatMul | SwiGlu
    | StoreKv | Attention | BlockConv | DeltaNet | Choose | Walk
)  # fmt: skip
