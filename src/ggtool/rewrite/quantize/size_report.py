"""What a quantization did to each group of tensors."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ggtool.rewrite.encoding import Rewrite
from ggtool.weights.architecture import block_index, is_matrix
from ggtool.weights.codecs import Loss

_LAST = ("head", "vectors")


@dataclass(frozen=True)
class Group:
    name: str
    tensor_types: dict[str, int]
    weights: int
    source_bytes: int
    bytes: int
    error: float | None  # relative RMS error of the tensors that were rounded; None if nothing was written


def _group_name(rewrite: Rewrite, n_layers: int) -> str:
    """The matrices of one role in every layer are a group."""
    name = rewrite.source.name
    if not is_matrix(rewrite.source):
        return "vectors"
    if block_index(name) >= n_layers:
        return "head"
    return name.removesuffix(".weight").removeprefix(f"blk.{block_index(name)}.")


def sum_up(name: str, rewrites: Sequence[Rewrite], losses: Mapping[str, Loss] | None) -> Group:
    sources = [rewrite.source for rewrite in rewrites]
    return Group(
        name,
        dict(Counter(rewrite.type.name for rewrite in rewrites)),
        sum(source.n_rows * source.n_columns for source in sources),
        sum(source.source_bytes for source in sources),
        sum(rewrite.spec.n_bytes for rewrite in rewrites),
        None if losses is None else sum((losses.get(s.name, Loss()) for s in sources), Loss()).relative_error,
    )


def by_group(rewrites: Sequence[Rewrite], n_layers: int, losses: Mapping[str, Loss] | None) -> list[Group]:
    members = defaultdict(list)
    for rewrite in rewrites:
        members[_group_name(rewrite, n_layers)].append(rewrite)
    return [sum_up(name, members[name], losses) for name in sorted(members, key=lambda name: (name in _LAST, name))]
