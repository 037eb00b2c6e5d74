"""Fail if a test in pytest's JUnit reports skipped, and `allowed-skips` does not list it.

python .ci/check_skips.py REPORT.xml...
"""

import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree


def skips_in(report: str) -> Iterator[tuple[str, str]]:
    """Each test's dotted name, and its reason. A module that skips whole has only its own name."""
    for case in ElementTree.parse(report).iter("testcase"):
        for skip in case.iter("skipped"):
            yield f"{case.get('classname')}.{case.get('name')}".lstrip("."), skip.text or skip.get("message", "")


def main(reports: list[str]) -> None:
    lines = Path(__file__).with_name("allowed-skips").read_text().splitlines()
    allowed = [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]
    unlisted = [
        f"{test}: {reason}"
        for report in reports
        for test, reason in skips_in(report)
        if not any(fnmatchcase(test, pattern) and part in reason for pattern, part in allowed)
    ]
    if unlisted:
        sys.exit("\n".join(["These tests skipped, and are not in .ci/allowed-skips:", *unlisted]))


if __name__ == "__main__":
    main(sys.argv[1:])
