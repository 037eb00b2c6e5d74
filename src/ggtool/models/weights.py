"""A GGUF file's tensors on a back end, each with the rotation that belongs to it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ggtool.backends.base import Backend, Item
from ggtool.backends.ops import N_AXES, Buffer, Matrix, Rotation, as_turns
from ggtool.formats.gguf_read import Gguf
from ggtool.weights.architecture import EMBEDDING, OUTPUT, ROPE_FACTORS, Architecture, Rope, check_model
from ggtool.weights.codecs import read_floats, require_runnable
from ggtool.weights.hadamard import swap_head_axes
from ggtool.weights.rotation import read_rotation
from ggtool.weights.tables import is_table


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    rotation: Rotation | None
    bias: Buffer | None


class Weights:
    """Puts a file's tensors on a back end. Each matrix is stored once, so a draft head shares the trunk's tables."""

    def __init__(self, file: Gguf, backend: Backend, drafter: Architecture | None = None) -> None:
        """`drafter` is the architecture of a file that only drafts. Any other file is checked as a whole model."""
        self.file = file
        self.backend = backend
        self.arch = drafter or check_model(file)
        self._head_prefix = "" if drafter else self.arch.head_prefix
        self._plan = read_rotation(file)
        self._matrices: dict[str, Matrix] = {}
        self._rotations: dict[tuple[int, bool], Rotation] = {}

    def _item(self, name: str) -> Item:
        return "head" if name.startswith(self._head_prefix) else "weights"

    def first_of(self, *names: str) -> str:
        return next(name for name in names if name in self.file.tensors)

    def vector(self, name: str) -> Buffer:
        tensor = self.file.tensors[name]
        return self.backend.deferred(tensor.shape, np.float32, self._item(name), lambda: read_floats(tensor))

    def optional_vector(self, name: str) -> Buffer | None:
        return self.vector(name) if name in self.file.tensors else None

    def transposed(self, name: str) -> Buffer:
        tensor = self.file.tensors[name]
        return self.backend.deferred(tensor.shape[::-1], np.float32, self._item(name), lambda: read_floats(tensor).T)

    def linear(self, name: str) -> Linear:
        """Return a matrix with its rotation and bias. The embedding's rotation is undone by a look-up."""
        tensor = self.file.tensors[name]
        if name not in self._matrices:
            require_runnable(tensor)
            store = self.backend.table if is_table(self.file, name) else self.backend.matrix
            self._matrices[name] = store(tensor, self._item(name))
        bias = self.optional_vector(name.removesuffix("weight") + "bias")
        return Linear(self._matrices[name], self._rotation(name, tensor.n_columns), bias)

    def output(self, *preferred: str) -> Linear:
        return self.linear(self.first_of(*preferred, OUTPUT, EMBEDDING))

    def _rotation(self, name: str, width: int) -> Rotation | None:
        plan, net = self._plan, self.arch.delta_net
        if plan is None or not (name in plan.matrices or (name == EMBEDDING and plan.embedding)):
            return None
        regrouped = plan.grouped_values and name.endswith("ssm_out.weight")
        if (width, regrouped) not in self._rotations:
            signs = self.backend.constant(np.array(plan.signs.get(width, [1] * width), np.float32))
            order = None
            if regrouped and net:
                n_repeats = net.n_value_heads // net.n_key_heads
                columns = swap_head_axes(n_repeats, net.n_key_heads, net.head_size)
                order = self.backend.constant(columns.astype(np.uint32))  # int32 would make it an input of each pass
            self._rotations[width, regrouped] = Rotation(plan.block_size, signs, order)
        return self._rotations[width, regrouped]

    @cached_property
    def rope_turns(self) -> Buffer:
        return self.backend.deferred((self.arch.rope.n_dims // 2,), np.uint64, "scratch", self._read_rope_turns)

    @cached_property
    def rope_axes(self) -> Buffer:
        rope = self.arch.rope
        return self.backend.constant(np.arange(rope.n_dims // 2, dtype=np.uint32) % sum(rope.sections) % N_AXES)

    def _read_rope_turns(self) -> NDArray[np.uint64]:
        return as_turns(rope_frequencies(self.file, self.arch.rope))


def rope_frequencies(file: Gguf, rope: Rope) -> NDArray[np.float64]:
    """Return RoPE's frequency for each pair of columns, in radians a position."""
    pairs = np.arange(rope.n_dims // 2)
    frequencies: NDArray[np.float64] = rope.position_scale * rope.base ** (-2 * pairs / rope.n_dims)
    if ROPE_FACTORS in file.tensors:
        frequencies /= read_floats(file.tensors[ROPE_FACTORS])
    if rope.sections:
        # Pairs are dealt to three position axes in turn. Those left over get a fourth, which is 0 for text.
        turn = pairs % sum(rope.sections)
        frequencies[turn >= 3 * np.array(rope.sections)[turn % 3]] = 0
    return frequencies
