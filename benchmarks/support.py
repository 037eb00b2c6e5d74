"""Makes `support` mean the package tests/support here too. It holds what tests and benchmarks both need."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[1] / "tests" / "support")]
