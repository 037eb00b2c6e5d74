"""A job's folder in the cache, and its clock. Both outlast a kill."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass

from ggtool.errors import GgtoolError
from ggtool.formats.output import remove_folder
from ggtool.store.entries import Entry

log = logging.getLogger(__name__)

VERSION = 1  # of the files in the folder. It is in the folder's key, so another version's work is never read


@dataclass
class TimeSpent:
    seconds: float = 0  # spent, in all runs
    load_seconds: float = 0  # that the trunk took to load
    fitting_since: float = 0  # 0 while replies are still being collected


class Workspace:
    def __init__(self, entry: Entry, started: float) -> None:
        """`started` is when this run began, by `time.monotonic`."""
        self._entry, self.folder = entry, entry.folder
        self.checkpoint_path = self.folder / "checkpoint.pt"
        self.progress = TimeSpent(**entry.read_note("progress"))
        self.is_resumed = self.progress.seconds > 0
        self._origin = started - self.progress.seconds

    def seconds(self) -> float:
        """Return the seconds since the job began, less the time between its runs, and what a kill lost."""
        return time.monotonic() - self._origin

    def save_progress(self) -> None:
        self.progress.seconds = self.seconds()
        self._entry.write_note("progress", asdict(self.progress))

    def turn_back(self, seconds: float) -> None:
        """Set the clock to an earlier time, from which lost work is done again."""
        self._origin = time.monotonic() - seconds
        self.save_progress()

    def start_again(self) -> None:
        """Go back to collecting, with the replies that are left and nothing fitted."""
        self.checkpoint_path.unlink(missing_ok=True)
        self.progress, self.is_resumed = TimeSpent(), False
        self.turn_back(0)

    def remove(self) -> None:
        remove_folder(self.folder)


def entry_for(identity: str, released_identity: str | None = None) -> Entry:
    """Return a job's entry. One that ggtool 0.1.0 began, under the identity that it gave the job, is moved there."""
    entry, released = (Entry.of("training", f"{VERSION} {each or identity}") for each in (identity, released_identity))
    if released.folder.exists() and not entry.folder.exists():
        released.folder.rename(entry.folder)
    return entry


@contextmanager
def open_workspace(entry: Entry, source: str, started: float) -> Iterator[Workspace]:
    with ExitStack() as stack:
        try:
            stack.enter_context(entry.writing(source, wait=False))
        except TimeoutError:
            raise GgtoolError(f"another ggtool is already training {source}") from None
        entry.folder.chmod(0o700)  # the replies hold the user's prompts
        try:
            yield Workspace(entry, started)
        except KeyboardInterrupt:
            log.info("stopped; the same command resumes, and `ggtool cache clean %s` discards the work", entry.key)
            raise
