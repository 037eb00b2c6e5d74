"""llama.cpp's side of `cpu.py`: one timing of one file, through llama-cpp-python."""

import ctypes
import statistics
import struct

import llama_cpp
import numpy as np
from cpu_work import SHALLOW_POSITIONS, Timing, Work
from synthetic import seconds


def _repeat_cache(model: llama_cpp.Llama, n_positions: int) -> None:
    """Make the sequence `n_positions` long by repeating its cached rows, in llama.cpp's saved state.

    The state of a hybrid model: magic, sequence, streams, cells; a record for each cell; four words, of
    which the second counts layers; type, row size and rows for each layer's keys, then for the values;
    and last the recurrent state, which starts with its cell count and position.
    """
    saved = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(model.ctx, 0))()
    llama_cpp.llama_state_seq_get_data(model.ctx, saved, len(saved), 0)
    state, n_cells = bytes(saved), model.n_tokens
    # Position, sequence count, two more coordinates, token and sequence.
    cells = np.frombuffer(state, "<i4", 6 * n_cells, offset=16).reshape(n_cells, 6)
    if not np.array_equal(cells[:, 0], np.arange(n_cells)):
        raise SystemExit("this llama.cpp saves its state in another form than the one of the `peer` extra")
    cells = np.tile(cells, (n_positions // n_cells, 1))
    cells[:, [0, 2, 3]] = np.arange(n_positions)[:, None]
    at = 16 + 24 * n_cells + 16
    parts = [state[:12], struct.pack("<I", n_positions), cells.tobytes(), state[at - 16 : at]]
    for _ in range(2 * struct.unpack_from("<I", state, at - 12)[0]):
        end = at + 12 + n_cells * struct.unpack_from("<Q", state, at + 4)[0]
        parts += [state[at : at + 12], state[at + 12 : end] * (n_positions // n_cells)]
        at = end
    deep = b"".join([*parts, state[at : at + 4], struct.pack("<i", n_positions - 1), state[at + 8 :]])
    if not llama_cpp.llama_state_seq_set_data(
        model.ctx, (ctypes.c_uint8 * len(deep)).from_buffer_copy(deep), len(deep), 0
    ):
        raise SystemExit("llama.cpp refused the repeated state")
    model.n_tokens = n_positions


def run(work: Work) -> Timing:
    kv_type = getattr(llama_cpp, f"GGML_TYPE_{work.kv_type.upper()}")
    model = llama_cpp.Llama(
        work.path,
        n_ctx=work.n_positions,
        n_threads=work.n_threads,
        n_threads_batch=work.n_threads,
        type_k=kv_type,
        type_v=kv_type,
        flash_attn=True,  # llama.cpp's own default, and a quantized cache needs it
        verbose=False,
    )
    tokens = np.random.default_rng(0).integers(model.n_vocab(), size=work.n_positions).tolist()

    def read(n_tokens: int) -> float:
        return seconds(lambda: model.eval(tokens[model.n_tokens : model.n_tokens + n_tokens]))

    read(2)  # pages the weights in
    timing = {}
    for n_tokens in sorted(work.prompts, reverse=True):
        model.reset()
        timing[f"prefill {n_tokens}"] = read(n_tokens)
    if work.depth:
        model.reset()
        read(SHALLOW_POSITIONS)
        _repeat_cache(model, work.depth)
    timing["decode"] = statistics.median(read(1) for _ in range(work.n_steps))
    return timing | {f"verify {width}": read(width) for width in work.widths}
