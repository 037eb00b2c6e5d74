"""Names the files that hold a sequence. A name describes its file fully, so the names are the only index."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ggtool.engine.cache.prompt_cache import PAGE
from ggtool.engine.prefix import PrefixKeys

_POINT_NAME = re.compile(r"\w+-(\d{8})-\w+-(\d+)((?:-\d+-\d+)*)\.point", re.ASCII)


@dataclass(frozen=True)
class Point:
    """A checkpoint's position and sizes, which its file's name records."""

    length: int
    n_kept: int
    reaches: tuple[tuple[int, int], ...]  # each drafter's origin and end


@dataclass(frozen=True)
class Page:
    """Up to 256 positions of the trunk's KV cache, or of a drafter's, whose positions count from `origin`."""

    name: str
    drafter: int | None
    origin: int
    positions: range


class Names:
    """The file names of a sequence of at least one page. Each starts with `family`, a key of that first page."""

    def __init__(self, tokens: Sequence[int], identity: str, has_pages: Sequence[bool]) -> None:
        """`has_pages` says of each drafter whether it has a KV cache."""
        self._keys, self._n_tokens, self._has_pages = PrefixKeys(tokens, identity.encode()), len(tokens), has_pages
        self.family = self._keys.at(PAGE)[:12]

    def _stem(self, length: int) -> str:
        return f"{self.family}-{length:08}-{self._keys.at(length)}"

    def of(self, point: Point) -> str:
        reaches = "".join(f"-{origin}-{end}" for origin, end in point.reaches)
        return f"{self._stem(point.length)}-{point.n_kept}{reaches}.point"

    def pages(self, point: Point) -> Iterator[Page]:
        """Yield every page that a checkpoint needs."""
        spans: dict[int | None, tuple[int, int]] = {None: (0, point.length)}
        spans |= {index: reach for index, reach in enumerate(point.reaches) if self._has_pages[index]}
        for drafter, (origin, end) in spans.items():
            suffix = ".page" if drafter is None else f"-{drafter}-{origin}.page"
            for start in range(0, end - origin, PAGE):
                positions = range(start, min(start + PAGE, end - origin))
                yield Page(self._stem(origin + positions.stop) + suffix, drafter, origin, positions)

    def points(self, names: Iterable[str]) -> Iterator[Point]:
        """Yield the checkpoints among `names` that lie on this sequence."""
        for match in filter(None, map(_POINT_NAME.fullmatch, names)):
            numbers = [int(number) for number in match[3].split("-")[1:]]
            point = Point(int(match[1]), int(match[2]), tuple(zip(numbers[::2], numbers[1::2], strict=True)))
            is_plausible = len(point.reaches) == len(self._has_pages) and all(
                origin == end or origin < end <= point.length for origin, end in point.reaches
            )
            if is_plausible and point.length <= self._n_tokens and self.of(point) == match[0]:
                yield point
