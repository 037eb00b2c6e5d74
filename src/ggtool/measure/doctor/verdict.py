"""The result of one check."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# `noted` is for figures that have no right value, and for misses that a sound model may have.
Status = Literal["passed", "failed", "noted", "skipped"]
REPORT_IT = "please send us the file that --report writes"


@dataclass(frozen=True)
class Verdict:
    check: str
    status: Status
    summary: str
    figures: Mapping[str, object] = field(default_factory=dict)
    advice: str | None = None  # what to try next, after a failure


def judged(check: str, holds: bool, summary: str, figures: Mapping[str, object], advice: str) -> Verdict:
    """Return a pass or a failure. A figure that is not finite becomes None, since JSON has no such number."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in figures.items()}
    return Verdict(check, "passed" if holds else "failed", summary, finite, None if holds else advice)
