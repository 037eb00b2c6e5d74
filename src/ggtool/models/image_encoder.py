"""The image encoder: a transformer over an image's patches, and a merger that makes a trunk's row of each four.

Patches go through it a chunk at a time. Each layer takes two sweeps: one stores every patch's key and value in a KV
cache, which all layers reuse, and the other attends to it. So scratch and scores never grow with the image.
"""

import math
from collections.abc import Generator, Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops
from ggtool.backends.base import Backend, Program
from ggtool.backends.ops import Activations, Buffer
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.images import Picture
from ggtool.formats.tensors import F16
from ggtool.weights.codecs import read_floats, require_runnable
from ggtool.weights.vision import MERGE, VisionShape

Floats = NDArray[np.float32]

_CELL_PATCHES = MERGE**2
_CHUNK_PATCHES = 384  # whole tiles on the CPU and on a GPU
_ROPE_BASE = 10000


def patches_of(picture: Picture, shape: VisionShape) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Each patch as [channel, y, x], and its own y and x. Cells go row by row, and so do the patches of each."""
    (height, width), side = picture.grid, shape.patch_size
    patches = picture.pixels().reshape(height, MERGE, side, width, MERGE, side, 3).transpose(0, 3, 1, 4, 6, 2, 5)
    places = np.indices((MERGE * height, MERGE * width), np.int32).reshape(2, height, MERGE, width, MERGE)
    return patches.reshape(-1, 3, side, side), places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def normalized(patches: NDArray[np.uint8], shape: VisionShape) -> Floats:
    mean, deviation = (np.array(each, np.float32)[:, None, None] for each in (shape.mean, shape.deviation))
    return ((patches / np.float32(255) - mean) / deviation).reshape(len(patches), -1).astype(np.float32, copy=False)


class ImageEncoder:
    def __init__(self, file: Gguf, shape: VisionShape, backend: Backend, max_rows: int) -> None:
        self.file, self.shape, self.backend, self.max_rows = file, shape, backend, max_rows
        b, n_patches = backend, _CELL_PATCHES * max_rows
        self._chunk = chunk = min(_CHUNK_PATCHES, n_patches)
        self._ops: list[ops.Op] = []
        self._activations: dict[Hashable, Activations] = {}
        self._n_patches, self._n_cells = (b.buffer((1,), np.int32) for _ in range(2))
        self._indices, self._lasts, self._slots = (b.buffer((chunk,), np.int32) for _ in range(3))
        self._places = b.buffer((chunk, ops.N_AXES), np.int32)

        self._head_size = b.fast_head_size(shape.head_size)
        e, wide = shape.width, shape.n_heads * self._head_size
        heads = (shape.n_heads, self._head_size)
        self._cache = b.kv_cache(ops.KvShape(F16, F16, 1, n_patches, *heads, n_patches, n_patches))
        self._residuals, self._all_queries = b.buffer((n_patches, e)), b.buffer((n_patches, wide))
        self._x, self._normed = b.buffer((chunk, e)), b.buffer((chunk, e))
        self._q, self._k, self._v, self._queries = (b.buffer((chunk, wide)) for _ in range(4))
        self._qkv, self._inner = b.buffer((chunk, 3 * e)), b.buffer((chunk, shape.ffn_width))
        self._pixels = b.buffer((chunk, 3 * shape.patch_size**2))
        self._rows = b.buffer((chunk // _CELL_PATCHES, shape.out_width))
        self._make_constants()

        self._embed = self._record_embedding()
        blocks = [f"v.blk.{layer}." for layer in range(shape.n_layers)]
        self._sweeps = [record(block) for block in blocks for record in (self._record_storing, self._record_mixing)]
        self._merge = self._record_merger()

    def _make_constants(self) -> None:
        """Heads are padded with zeros to the size that the back end is fast at."""
        b, shape, size = self.backend, self.shape, self.shape.head_size
        heads, columns = np.divmod(np.arange(shape.n_heads * self._head_size), self._head_size)
        spread = (
            np.where(columns < size, part * shape.width + heads * size + columns, ops.NO_COLUMN) for part in range(3)
        )
        self._spread = [b.constant(each.astype(np.uint32)) for each in spread]
        self._packed = b.constant(np.flatnonzero(columns < size).astype(np.uint32))
        # The first half of the pairs turn with y, and the others with x.
        frequencies = _ROPE_BASE ** (-4 * np.arange(size // 4) / size)
        self._turns = b.constant(ops.as_turns(np.tile(frequencies, 2)))
        self._axes = b.constant(np.arange(2, dtype=np.uint32).repeat(size // 4))

    def _vector(self, name: str) -> Buffer:
        tensor = self.file.tensors[name]
        return self.backend.deferred(tensor.shape, np.float32, "weights", lambda: read_floats(tensor))

    def _multiply(
        self, name: str, x: Buffer, out: Buffer, n_rows: Buffer, adds: bool = False, suffix: str = ""
    ) -> None:
        tensor = self.file.tensors[f"{name}.weight{suffix}"]
        require_runnable(tensor)
        matrix = self.backend.matrix(replace(tensor, shape=(out.shape[1], x.shape[1])))
        if (key := (x.shape, self.backend.activation_form(tensor.type))) not in self._activations:
            self._activations[key] = self.backend.activations(tensor.type, *x.shape)
        product = ops.Product(self._activations[key], matrix, None if suffix else self._vector(f"{name}.bias"))
        self._ops += [ops.Prepare(n_rows, x, None, 0, None, product.x), ops.MatMul(n_rows, (product,), (out,), adds)]

    def _norm(self, name: str) -> Buffer:
        weight, bias = self._vector(f"{name}.weight"), self._vector(f"{name}.bias")
        self._ops.append(ops.LayerNorm(self._n_patches, self._x, weight, bias, self.shape.norm_eps, self._normed))
        return self._normed

    def _fetch(self, whole: Buffer, chunk: Buffer) -> None:
        self._ops.append(ops.CopyRows(self._n_patches, whole, self._indices, chunk, None))

    def _finish(self, kept: tuple[Buffer, Buffer] | None = None) -> Program:
        """`kept` is a chunk's buffer, and the whole image's that it goes into."""
        if kept:
            self._ops.append(ops.CopyRows(self._n_patches, kept[0], None, kept[1], self._indices))
        program, self._ops = self.backend.compile(self._ops), []
        return program

    def _record_embedding(self) -> Program:
        """The host puts the positions' rows in the residual. A still image is both frames of the convolution."""
        for suffix in ("", ".1"):
            self._multiply("v.patch_embd", self._pixels, self._x, self._n_patches, adds=True, suffix=suffix)
        return self._finish((self._x, self._residuals))

    def _record_storing(self, block: str) -> Program:
        n, heads = self._n_patches, (self._q, self._k, self._v)
        self._fetch(self._residuals, self._x)
        self._multiply(block + "attn_qkv", self._norm(block + "ln1"), self._qkv, n)
        scales = (math.sqrt(self._head_size / self.shape.head_size), 1, 1)  # `StoreKv` divides by the padded size
        self._ops += [ops.PickColumns(n, self._qkv, *part) for part in zip(self._spread, scales, heads, strict=True)]
        self._ops.append(
            ops.StoreKv(
                n, self._indices, self._slots, *heads, q_norm=None, k_norm=None, eps=0, turns=self._turns,
                pairs="halves", gated=False, cache=self._cache, queries=self._queries,
                places=self._places, axes=self._axes,
            )
        )  # fmt: skip
        return self._finish((self._queries, self._all_queries))

    def _record_mixing(self, block: str) -> Program:
        n, mixed = self._n_patches, self._v
        self._fetch(self._residuals, self._x)
        self._fetch(self._all_queries, self._queries)
        # Every patch attends as if it were the last.
        self._ops.append(ops.Attention(n, self._lasts, self._slots, self._queries, None, self._cache, mixed))
        self._ops.append(ops.PickColumns(n, mixed, self._packed, 1, self._normed))
        self._multiply(block + "attn_out", self._normed, self._x, n, adds=True)
        self._multiply(block + "ffn_up", self._norm(block + "ln2"), self._inner, n)
        self._ops.append(ops.Gelu(n, self._inner))
        self._multiply(block + "ffn_down", self._inner, self._x, n, adds=True)
        return self._finish((self._x, self._residuals))

    def _record_merger(self) -> Program:
        b, n, e = self.backend, self._n_cells, self.shape.width
        cells, inner = (b.buffer((self._chunk // _CELL_PATCHES, _CELL_PATCHES * e)) for _ in range(2))
        self._fetch(self._residuals, self._x)
        normed = self._norm("v.post_ln")
        for patch in range(_CELL_PATCHES):
            sources = b.constant(np.arange(patch, self._chunk, _CELL_PATCHES, dtype=np.uint32))
            self._ops.append(ops.CopyRows(n, normed, sources, cells, None, patch * e))
        self._multiply("mm.0", cells, inner, n)
        self._ops.append(ops.Gelu(n, inner))
        self._multiply("mm.2", inner, self._rows, n)
        return self._finish()

    @cached_property
    def position_table(self) -> Floats:
        side = self.shape.table_side
        return read_floats(self.file.tensors["v.position_embd.weight"]).reshape(side, side, -1)

    def _position_rows(self, places: NDArray[np.int32], grid: tuple[int, int]) -> Floats:
        """The table, stretched bilinearly so that its corners lie on the image's."""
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

    def encode(self, picture: Picture) -> Generator[None, None, Floats]:
        """Returns its rows. It yields after each short step, and other models may run in between."""
        if picture.n_rows > self.max_rows:
            raise ValueError(f"an image of {picture.n_rows} rows does not fit {self.max_rows}")
        b, (patches, places) = self.backend, patches_of(picture, self.shape)
        rows = np.empty((picture.n_rows, self.shape.out_width), np.float32)
        for program in (self._embed, *self._sweeps, self._merge):
            for first in range(0, len(patches), self._chunk):
                part = slice(first, first + self._chunk)
                n = len(own := places[part])
                b.write(self._n_patches, [n])
                b.write(self._n_cells, [n // _CELL_PATCHES])
                b.write(self._indices, np.arange(first, first + n))
                b.write(self._lasts, np.full(n, len(patches) - 1))
                b.write(self._places, np.pad(own, ((0, 0), (0, ops.N_AXES - 2))))
                if program is self._embed:
                    b.write(self._pixels, normalized(patches[part], self.shape))
                    b.write(self._x, self._position_rows(own, picture.grid))
                program()
                if program is self._merge:
                    rows[first // _CELL_PATCHES :][: n // _CELL_PATCHES] = b.read(self._rows, n // _CELL_PATCHES)
                b.wait()
                yield
        return rows
