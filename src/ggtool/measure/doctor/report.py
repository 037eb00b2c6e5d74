"""`doctor --report`: Markdown to paste into a bug report or a table of results."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from ggtool import system
from ggtool.measure.doctor.devices import Finding
from ggtool.measure.doctor.verdict import Verdict
from ggtool.measure.facts import Facts

# The folders of an absolute path, on any system.
_FOLDERS = re.compile(r"""(?<![\w:/.~-])(?:[A-Za-z]:|~)?[/\\]+(?:[^\s/\\'"]+[/\\]+)+""")


def without_folders(text: str, paths: Iterable[str] = ()) -> str:
    """Leave only the last name of each path, since an error's message may quote one.

    No pattern can tell where a folder with a space in its name ends. So those of `paths`, and ours, go first.
    """
    own = (system.cache_folder(), Path.home(), Path.cwd(), Path(tempfile.gettempdir()))
    given = (system.expand_home(path) for path in paths)
    folders = {*own, *(each.parent for path in given for each in (path, path.absolute(), path.resolve()))}
    for folder in sorted((str(each) for each in folders if each.name), key=len, reverse=True):
        for spelling in (folder, repr(folder)[1:-1]):  # an OSError doubles Windows' backslashes
            text = re.sub(rf"(?<![\w.-]){re.escape(spelling)}(?=[/\\'\"]|[:,;]?(?:\s|$))", "/.", text)
    return _FOLDERS.sub("", text)


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        text = f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())
        return re.sub(r"([\\|<*\[])", r"\\\1", text)

    lines = (titles, ["---"] * len(titles), *rows)
    return "".join(f"| {' | '.join(map(cell, line))} |\n" for line in lines)


def model_report(facts: Facts, verdicts: Sequence[Verdict], paths: Sequence[str]) -> str:
    """`paths` are those that the user named."""
    results = ((each.check, each.status, without_folders(each.summary, paths)) for each in verdicts)
    figures = ((each.check, *figure) for each in verdicts for figure in each.figures.items())
    tables = (
        _table(("Check", "Verdict", "Finding"), results),
        _table(("Fact", "Value"), facts.items()),
        _table(("Check", "Figure", "Value"), figures),
    )
    return "\n".join(("## ggtool doctor\n", *tables))


def device_report(facts: Facts, findings: Sequence[Finding]) -> str:
    rows = (
        (each.name or each.backend, each.status, each.device or "", without_folders(each.detail)) for each in findings
    )
    tables = (_table(("Name", "Verdict", "Device", "Finding"), rows), _table(("Fact", "Value"), facts.items()))
    return "\n".join(("## ggtool doctor\n", *tables))
