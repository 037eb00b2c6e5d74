"""The image encoder: a transformer over an image's patches, and a merger that makes a trunk's row of each four.

Patches go through it a chunk at a time, and a sweep runs one program over all the chunks. In each layer, one sweep
stores every patch's key and value in a KV cache, which all layers reuse, and another attends to it. Where that cache
would be large, those two are repeated for each group of heads. A last sweep adds the results to the residual.

Other models may run between any two steps. So a step keeps nothing in the back end's rooms: what lasts is in the cache,
or in buffers of the whole image that a GPU leaves in host memory.
"""

import math
from collections.abc import Generator, Hashable, Iterator
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops
from ggtool.backends.base import Backend, Program
from ggtool.backends.ops import Activations, Buffer
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.images import Picture
from ggtool.formats.tensors import F16
from ggtool.models.image_weights import Affine, affine, feed_forward
from ggtool.weights.codecs import read_floats
from ggtool.weights.vision import MERGE, VisionShape

Floats = NDArray[np.float32]

_REVISION = 3  # changes whenever the same file and back end would give an image other bits
_CELL_PATCHES = MERGE**2
_CHUNK_PATCHES = 512  # a GPU's scratch for a prompt's pass holds as many
_MAX_CACHE_BYTES = 64 << 20
_MIN_GROUP_HEADS = 4  # fewer would leave most of a card idle
_ROPE_BASE = 10000


def patches_of(picture: Picture, shape: VisionShape) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return each patch as [channel, y, x], and its own y and x. Cells go row by row, and so do the patches of each."""
    (height, width), side = picture.grid, shape.patch_size
    patches = picture.pixels().reshape(height, MERGE, side, width, MERGE, side, 3).transpose(0, 3, 1, 4, 6, 2, 5)
    places = np.indices((MERGE * height, MERGE * width), np.int32).reshape(2, height, MERGE, width, MERGE)
    return patches.reshape(-1, 3, side, side), places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def normalized(patches: NDArray[np.uint8], shape: VisionShape) -> Floats:
    mean, deviation = (np.array(each, np.float32)[:, None, None] for each in (shape.mean, shape.deviation))
    return ((patches / np.float32(255) - mean) / deviation).reshape(len(patches), -1).astype(np.float32, copy=False)


def _count_group_heads(n_heads: int, head_bytes: int) -> int:
    """Return how many heads attend at a time, where each takes that much of the cache."""
    most = max(_MIN_GROUP_HEADS, _MAX_CACHE_BYTES // head_bytes)
    return max(n for n in range(1, n_heads + 1) if n_heads % n == 0 and n <= most)


class ImageEncoder:
    """Turns a picture of at most `max_rows` cells into rows for the trunk. That limit changes no bit of them."""

    def __init__(self, file: Gguf, shape: VisionShape, backend: Backend, max_rows: int) -> None:
        self.file, self.shape, self.backend, self.max_rows = file, shape, backend, max_rows
        b, n_patches = backend, _CELL_PATCHES * max_rows
        self._chunk = min(_CHUNK_PATCHES, n_patches)
        self._ops: list[ops.Op] = []
        self._activations: dict[Hashable, Activations] = {}
        self._n_patches, self._n_cells = (b.buffer((1,), np.int32) for _ in range(2))
        self._indices, self._lasts, self._slots = (b.buffer((self._chunk,), np.int32) for _ in range(3))
        self._places = b.buffer((self._chunk, ops.N_AXES), np.int32)

        self._head_size = b.fast_head_size(shape.head_size)
        self._n_heads = _count_group_heads(shape.n_heads, 2 * n_patches * F16.row_bytes(self._head_size))
        heads = (self._n_heads, self._head_size)
        self._cache = b.kv_cache(ops.KvShape(F16, F16, 1, n_patches, *heads, n_patches, n_patches))
        self._residuals, self._all_mixed, self._all_queries = (
            b.slow_buffer((n_patches, n_columns)) for n_columns in (shape.width, shape.width, math.prod(heads))
        )
        blocks = [f"v.blk.{layer}." for layer in range(shape.n_layers)]
        self._feed_forwards = {block: feed_forward(file, block, may_round=not b.is_exact) for block in blocks}
        self._make_chunk_buffers({up.matrix.n_rows for up, _ in self._feed_forwards.values()})
        self._make_constants()

        self._embed = self._record_embedding()
        self._sweeps = [sweep for block in blocks for sweep in self._record_block(block)]
        self._merge, self._project = self._record_merging(), self._record_projection()

    @property
    def arithmetic(self) -> str:
        """A name that is equal wherever the same weights and pixels give the same bits."""
        return f"{self.shape} {self.backend.arithmetic} {_REVISION}"

    def _make_chunk_buffers(self, inner_widths: set[int]) -> None:
        b, shape, n, e = self.backend, self.shape, self._chunk, self.shape.width
        packed, padded = self._n_heads * shape.head_size, self._n_heads * self._head_size
        self._queries, self._attended = b.buffer((n, padded)), b.buffer((n, padded))  # attention overwrites the room
        patch_widths = (e, e, packed, padded, padded, padded, 3 * packed, 3 * shape.patch_size**2)
        cell_widths = (_CELL_PATCHES * e, _CELL_PATCHES * e, shape.out_width)
        shapes = [(n, width) for width in (*patch_widths, *inner_widths)]
        buffers = iter(b.buffers_in("large", [(n // _CELL_PATCHES, width) for width in cell_widths] + shapes))
        self._cells, self._hidden, self._rows = islice(buffers, len(cell_widths))
        self._x, self._normed, self._packed, self._q, self._k, self._v, self._qkv, self._pixels, *inners = buffers
        self._inners = dict(zip(inner_widths, inners, strict=True))

    def _make_constants(self) -> None:
        """Make the tables that pad heads with zeros to the size that the back end is fast at, and those of RoPE."""
        b, size = self.backend, self.shape.head_size
        heads, columns = np.divmod(np.arange(self._n_heads * self._head_size), self._head_size)
        spread = (
            np.where(columns < size, (part * self._n_heads + heads) * size + columns, ops.NO_COLUMN)
            for part in range(3)
        )
        self._spread = [b.constant(each.astype(np.uint32)) for each in spread]
        self._unpadded = b.constant(np.flatnonzero(columns < size).astype(np.uint32))
        # The first half of the pairs turn with y, and the others with x.
        frequencies = _ROPE_BASE ** (-4 * np.arange(size // 4) / size)
        self._turns = b.constant(ops.as_turns(np.tile(frequencies, 2)))
        self._axes = b.constant(np.arange(2, dtype=np.uint32).repeat(size // 4))

    def _vector(self, name: str) -> Buffer:
        tensor = self.file.tensors[name]
        return self.backend.deferred(tensor.shape, np.float32, "weights", lambda: read_floats(tensor))

    def _multiply(self, weights: Affine, x: Buffer, out: Buffer, n_rows: Buffer, adds: bool = False) -> None:
        b, tensor = self.backend, weights.matrix
        if (key := (x.shape, b.activation_form(tensor.type))) not in self._activations:
            self._activations[key] = b.activations(tensor.type, x.shape[0], x.shape[1], room=0)
        bias = b.deferred((tensor.n_rows,), np.float32, "weights", weights.read_bias) if weights.read_bias else None
        product = ops.Product(self._activations[key], b.streamed_matrix(tensor), bias)
        self._ops += [ops.Prepare(n_rows, x, None, 0, None, product.x), ops.MatMul(n_rows, (product,), (out,), adds)]

    def _norm(self, name: str) -> Buffer:
        weight, bias = self._vector(f"{name}.weight"), self._vector(f"{name}.bias")
        self._ops.append(ops.LayerNorm(self._n_patches, self._x, weight, bias, self.shape.norm_eps, self._normed))
        return self._normed

    def _fetch(self, whole: Buffer, chunk: Buffer) -> None:
        self._ops.append(ops.CopyRows(self._n_patches, whole, self._indices, chunk, None))

    def _keep(self, chunk: Buffer, whole: Buffer, column: int = 0) -> None:
        self._ops.append(ops.CopyRows(self._n_patches, chunk, None, whole, self._indices, column))

    def _finish(self) -> Program:
        program, self._ops = self.backend.compile(self._ops), []
        return program

    def _record_embedding(self) -> Program:
        """Record the patch embedding, added to position rows from the host. A still image is both of its frames."""
        for suffix in ("", ".1"):
            self._multiply(affine(self.file, "v.patch_embd", suffix), self._pixels, self._x, self._n_patches, adds=True)
        self._keep(self._x, self._residuals)
        return self._finish()

    def _record_block(self, block: str) -> Iterator[Program]:
        for column in range(0, self.shape.width, self._packed.shape[1]):
            yield self._record_storing(block, column)
            yield self._record_attending(column)
        yield self._record_adding(block)

    def _record_storing(self, block: str, column: int) -> Program:
        """Record the queries, keys and values of the group of heads that starts at that column."""
        n, heads = self._n_patches, (self._q, self._k, self._v)
        starts = range(column, 3 * self.shape.width, self.shape.width)
        own_rows = [range(start, start + self._packed.shape[1]) for start in starts]
        self._fetch(self._residuals, self._x)
        weights = affine(self.file, block + "attn_qkv").with_rows(own_rows)
        self._multiply(weights, self._norm(block + "ln1"), self._qkv, n)
        scales = (math.sqrt(self._head_size / self.shape.head_size), 1, 1)  # `StoreKv` divides by the padded size
        self._ops += [ops.PickColumns(n, self._qkv, *part) for part in zip(self._spread, scales, heads, strict=True)]
        self._ops.append(
            ops.StoreKv(
                n, self._indices, self._slots, *heads, q_norm=None, k_norm=None, eps=0, turns=self._turns,
                pairs="halves", gated=False, cache=self._cache, queries=self._queries,
                places=self._places, axes=self._axes,
            )
        )  # fmt: skip
        self._keep(self._queries, self._all_queries)
        return self._finish()

    def _record_attending(self, column: int) -> Program:
        n = self._n_patches
        self._fetch(self._all_queries, self._queries)
        # Every patch attends as if it were the last.
        self._ops.append(
            ops.FullAttention(n, self._lasts, self._slots, self._queries, None, self._cache, self._attended)
        )
        self._ops.append(ops.PickColumns(n, self._attended, self._unpadded, 1, self._packed))
        self._keep(self._packed, self._all_mixed, column)
        return self._finish()

    def _record_adding(self, block: str) -> Program:
        n, (up, down) = self._n_patches, self._feed_forwards[block]
        inner = self._inners[up.matrix.n_rows]
        self._fetch(self._residuals, self._x)
        self._fetch(self._all_mixed, self._normed)
        self._multiply(affine(self.file, block + "attn_out"), self._normed, self._x, n, adds=True)
        self._multiply(up, self._norm(block + "ln2"), inner, n)
        self._ops.append(ops.Gelu(n, inner))
        self._multiply(down, inner, self._x, n, adds=True)
        self._keep(self._x, self._residuals)
        return self._finish()

    def _record_merging(self) -> Program:
        """Record the merger's first half. Its two matrices are the largest, so each has a sweep of its own."""
        n, e = self._n_cells, self.shape.width
        self._fetch(self._residuals, self._x)
        normed = self._norm("v.post_ln")
        for patch in range(_CELL_PATCHES):
            sources = self.backend.constant(np.arange(patch, self._chunk, _CELL_PATCHES, dtype=np.uint32))
            self._ops.append(ops.CopyRows(n, normed, sources, self._cells, None, patch * e))
        self._multiply(affine(self.file, "mm.0"), self._cells, self._hidden, n)
        self._ops.append(ops.Gelu(n, self._hidden))
        return self._finish()

    def _record_projection(self) -> Program:
        self._multiply(affine(self.file, "mm.2"), self._hidden, self._rows, self._n_cells)
        return self._finish()

    @cached_property
    def position_table(self) -> Floats:
        side = self.shape.table_side
        return read_floats(self.file.tensors["v.position_embd.weight"]).reshape(side, side, -1)

    def _position_rows(self, places: NDArray[np.int32], grid: tuple[int, int]) -> Floats:
        """Return the patches' position embeddings, interpolated so that the table's corners lie on the image's."""
        last = self.shape.table_side - 1
        exact = places * last / (MERGE * np.array(grid) - 1)
        low = exact.astype(np.int32)
        (y0, x0), (y1, x1), (down, right) = (
            low.T,
            np.minimum(low + 1, last).T,
            (exact - low).astype(np.float32).T[..., None],
        )
        table = self.position_table
        upper, lower = (table[y, x0] * (1 - right) + table[y, x1] * right for y in (y0, y1))
        return np.asarray(upper * (1 - down) + lower * down)

    def _chunks(self, places: NDArray[np.int32]) -> Iterator[slice]:
        """Yield each chunk of the patches, once the inputs that describe it are written."""
        b = self.backend
        for first in range(0, len(places), self._chunk):
            n = len(own := places[first : first + self._chunk])
            b.write(self._n_patches, [n])
            b.write(self._n_cells, [n // _CELL_PATCHES])
            b.write(self._indices, np.arange(first, first + n))
            b.write(self._lasts, np.full(n, len(places) - 1))
            b.write(self._places, np.pad(own, ((0, 0), (0, ops.N_AXES - 2))))
            yield slice(first, first + n)

    def encode(self, picture: Picture) -> Generator[None, None, Floats]:
        """Return a picture's rows. It yields after each short step, and other models may run in between."""
        if picture.n_rows > self.max_rows:
            raise ValueError(f"an image of {picture.n_rows} rows does not fit {self.max_rows}")
        b, (patches, places) = self.backend, patches_of(picture, self.shape)
        for program in (self._embed, *self._sweeps):
            for part in self._chunks(places):
                if program is self._embed:
                    b.write(self._pixels, normalized(patches[part], self.shape))
                    b.write(self._x, self._position_rows(places[part], picture.grid))
                program()
                b.wait()
                yield
        cells = []
        for part in self._chunks(places):
            self._merge()
            cells.append(b.read(self._hidden, (part.stop - part.start) // _CELL_PATCHES))
            yield
        for index, _ in enumerate(self._chunks(places)):
            b.write(self._hidden, cells[index])
            self._project()
            cells[index] = b.read(self._rows, len(cells[index]))
            yield
        return np.concatenate(cells)
