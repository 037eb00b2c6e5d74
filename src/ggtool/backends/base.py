"""The interface of a back end."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ggtool.backends.extents import Extent
from ggtool.backends.ops import Activations, Buffer, KvCache, KvShape, Matrix, Op, RecurrentState
from ggtool.backends.panels import row_runs
from ggtool.backends.stopwatch import Stopwatch
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import StoredTensor, TensorType
from ggtool.progress import byte_progress
from ggtool.weights.architecture import DeltaNetShape

Program = Callable[[], None]
Pass = Callable[[], bytes]  # runs a model to its end, and returns what it computed
TIMED_WIDTHS = (4, 16, 32, 64, 128)  # passes of these rows meet every choice of kernel that any width has
# What memory is for. The slow items are in host memory on a GPU, and the others in the back end's fast memory.
SlowItem = Literal["slow_kv", "slow_tables", "slow_vision"]
Item = Literal["weights", "head", "kv", "recurrent", "scratch", "graphs", "vision"] | SlowItem
SLOW_ITEMS: tuple[SlowItem, ...] = get_args(SlowItem)
# Memory that buffers take turns in. `Choose` may overwrite both rooms, and `Attention` the large one.
Room = Literal["large", "small"]


class DiskFullError(GgtoolError):
    """The KV cache's file cannot grow. It fails the request that needed the room, and no other."""


class _Unread(NamedTuple):
    tensor: StoredTensor
    storage: Any


class Backend(ABC):
    """Owns memory and runs step programs, for one thread at a time.

    Until `load`, a back end reads no tensor and takes no real memory: it only adds up its `ledger`.
    So building a model without loading it is how memory is planned, and the plan cannot drift.
    """

    name: str
    description: str  # for people: what it runs on
    device_description = ""  # names a GPU, since two may compute different bits. All CPUs agree
    driver: str | None = None  # a GPU's
    is_queued = False  # whether a program only starts when it is called, and `read` and `wait` wait for it
    is_exact = False  # whether it is an oracle, for which no model should trade accuracy for speed

    def __init__(self) -> None:
        self.ledger: Counter[Item] = Counter()
        self.stopwatch = Stopwatch()
        self._unread: list[_Unread | Callable[[], None]] = []  # what `load` will read or do, in order

    @property
    def layout_name(self) -> str:
        """A name that changes whenever a cache or a state is laid out differently here, or gets other bits."""
        return self.name

    @property
    def arithmetic(self) -> str:
        """A name that is equal wherever the same program gives the same bits."""
        return self.layout_name

    @property
    def largest_region_bytes(self) -> int:
        """The size of the largest allocation that `load` will ask a driver for."""
        return 0

    def fast_head_size(self, head_size: int) -> int:
        """Return the size to pad a head to, for a model that is free to choose."""
        return head_size

    def drafter_types(self, drafter: Gguf) -> Gguf:
        """Return a drafter's header in the types to load it as. They may be faster ones than its file's."""
        return drafter

    @contextmanager
    def counting_as(self, item: Item) -> Iterator[None]:
        """Count all the fast memory that is asked for within as `item`."""
        before = self.ledger.copy()
        yield
        added = self.ledger - before
        slow = Counter[Item]({kind: added[kind] for kind in SLOW_ITEMS})
        self.ledger = before + slow + Counter({item: added.total() - slow.total()})

    def wait(self) -> None:
        return

    def is_busy(self) -> bool:
        """Whether a program that was started has yet to finish."""
        return False

    def reserve_graphs(self, max_rows: int) -> None:
        """Give the programs that are compiled so far graphs for up to that many rows, if the back end has graphs."""
        return

    def check_kernels(self) -> None:
        """Make sure, before `load`, that the compiled programs will compute correctly here. See `FailedCheckError`."""
        return

    def warm_up(self, typical_passes: Sequence[Pass]) -> None:
        """Prepare, after `load`, whatever would otherwise keep the first requests waiting."""
        return

    def tier_boundary(self, n_cells: int) -> int | None:
        """Return the most cells up to `n_cells` that the fast tier can hold, or None if there are no tiers."""
        return n_cells

    def reserve_disk(self, slot: int, n_positions: int) -> None:
        """Take the disk space for a slot's first positions before they are touched, or raise DiskFullError."""
        return

    @abstractmethod
    def buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32, item: Item = "scratch") -> Buffer:
        """Return a buffer of zeros."""

    def buffer_in(self, room: Room, shape: tuple[int, ...]) -> Buffer:
        """Return floats that last until anything else in the room is written."""
        return self.buffers_in(room, [shape])[0]

    def buffers_in(self, room: Room, shapes: Sequence[tuple[int, ...]]) -> list[Buffer]:
        """Return floats that lie side by side in a room, and last until anything else there is written."""
        return [self.buffer(shape) for shape in shapes]

    def slow_buffer(self, shape: tuple[int, ...]) -> Buffer:
        """Return floats for the image encoder that only `CopyRows` touches. So they may lie in slow memory."""
        return self.buffer(shape)

    @abstractmethod
    def write(self, buffer: Buffer, rows: Sequence[Any] | NDArray[Any]) -> None:
        """Replace the first rows."""

    @abstractmethod
    def read(self, buffer: Buffer, n_rows: int) -> NDArray[Any]:
        """Return a copy of the first rows."""

    def read_later(self, buffer: Buffer, n_rows: int) -> Callable[[], NDArray[Any]]:
        """Start to read a few rows that a program wrote. The call that it returns waits for no later program.

        Only one such read may be pending.
        """
        rows = self.read(buffer, n_rows)
        return lambda: rows

    @abstractmethod
    def activation_form(self, weight_type: TensorType) -> Hashable:
        """Return a key that is equal for weight types that can read the same activations."""

    @abstractmethod
    def activations(self, kind: TensorType, max_rows: int, n_columns: int, room: int | None = None) -> Activations:
        """Return activations for weights of a type. In a numbered `room` they last until others there are written."""

    @abstractmethod
    def kv_cache(self, shape: KvShape) -> KvCache: ...

    @abstractmethod
    def recurrent_state(self, shape: DeltaNetShape, n_slots: int, max_logged: int) -> RecurrentState: ...

    @abstractmethod
    def row_extent(self, buffer: Buffer, row: int) -> Extent: ...

    @abstractmethod
    def cache_extents(self, cache: KvCache, slot: int, positions: range) -> list[Extent]:
        """Return where those positions lie, perhaps widened to multiples of 16. The tiers do not change the bytes."""

    @abstractmethod
    def state_extents(self, state: RecurrentState, slot: int, n_logged: int) -> list[Extent]:
        """Return where the committed state lies, and the first rows of the log."""

    @abstractmethod
    def compile(self, ops: Sequence[Op], /) -> Program:
        """Compile ops into a program, which can run once `load` has been called."""

    @abstractmethod
    def _matrix_storage(self, tensor: StoredTensor, item: Item) -> Any: ...

    @abstractmethod
    def _load_rows(self, tensor: StoredTensor, rows: range, storage: Any) -> None: ...

    def matrix(self, tensor: StoredTensor, item: Item = "weights") -> Matrix:
        return self._read_into(tensor, self._matrix_storage(tensor, item))

    def _read_into(self, tensor: StoredTensor, storage: Any) -> Matrix:
        self._unread.append(_Unread(tensor, storage))
        return Matrix(tensor, storage)

    def table(self, tensor: StoredTensor, item: Item = "weights") -> Matrix:
        """Return a matrix that only `Embed` reads, a few rows at a time. So it may lie in slow memory."""
        return self.matrix(tensor, item)

    def streamed_matrix(self, tensor: StoredTensor) -> Matrix:
        """Return a matrix of the image encoder, for the next program that is compiled and no other.

        It may lie in slow memory, and be copied to the small room for that program, which must leave the room alone.
        """
        return self.matrix(tensor)

    def _when_loading(self, work: Callable[[], None]) -> None:
        """Have `load` do some work, after it has read all that was asked for so far."""
        self._unread.append(work)

    def deferred(
        self, shape: tuple[int, ...], dtype: DTypeLike, item: Item, read: Callable[[], NDArray[Any]]
    ) -> Buffer:
        """Return a buffer that `load` fills with what `read` returns."""
        buffer = self.buffer(shape, dtype, item)
        self._when_loading(lambda: self.write(buffer, read()))
        return buffer

    def constant(self, values: NDArray[Any], item: Item = "scratch") -> Buffer:
        return self.deferred(values.shape, values.dtype, item, lambda: values)

    def load(self) -> None:
        """Take the memory that has been asked for, and read the tensors into it."""
        unread, self._unread = self._unread, []
        n_bytes = sum(part.tensor.n_bytes for part in unread if isinstance(part, _Unread))
        with byte_progress("loading", n_bytes) as advance:
            for part in unread:
                if isinstance(part, _Unread):
                    for rows in row_runs(part.tensor):
                        self._load_rows(part.tensor, rows, part.storage)
                        advance(len(rows) * part.tensor.row_bytes)
                else:
                    part()
