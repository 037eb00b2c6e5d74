"""ggtool's quantize and eval against llama-quantize and llama-perplexity, on a small real model.

    python benchmarks/quantize.py --llama /where/llama.cpp/bin

The text is the topic pages of Python's own help. Both quantizers start from one F16 file, and
llama-perplexity scores both results.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from synthetic import seconds


def run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


def show(label: str, ours: float, theirs: float) -> None:
    print(f"{label:<32}{ours:>12.6g}{theirs:>12.6g}{ours / theirs:>8.3f}", flush=True)


class Comparison:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.base, self.text, self.base_logits = (folder / name for name in ("f16.gguf", "text", "logits"))
        self.ours, self.theirs = folder / "ours.gguf", folder / "theirs.gguf"
        self.ggtool = partial(run, sys.executable, "-m", "ggtool")
        self.ggtool("quantize", options.model, "--type", "F16", "-o", self.base)
        self.pages = "\n".join(topics[name] for name in sorted(topics))
        self.text.write_text(self.pages[: len(self.pages) // 2], encoding="utf-8")

    def llama(self, program: str, *arguments: object) -> str:
        return run(self.options.llama / f"llama-{program}", *arguments)

    def write_ours(self, *flags: object) -> None:
        self.ggtool("quantize", self.base, "--type", self.options.type, "-o", self.ours, *flags)

    def write_theirs(self, *flags: object) -> None:
        self.llama("quantize", *flags, self.base, self.theirs, self.options.type)

    def our_eval(self, model: Path, *flags: object) -> dict:
        output = self.ggtool("eval", "-m", model, "-f", self.text, "--chunks", self.options.chunks, "--json", *flags)
        return json.JSONDecoder().raw_decode(output)[0]

    def their_eval(self, model: Path, label: str, *flags: object) -> float:
        flags += ("--chunks", self.options.chunks, "-b", 512, "--kl-divergence-base", self.base_logits)
        output = self.llama("perplexity", "-m", model, "-f", self.text, *flags)
        return float(re.findall(label + r"\s*([\d.]+)", output)[0])

    def their_divergence(self, model: Path) -> float:
        return self.their_eval(model, r"Mean\s+KLD:", "--kl-divergence")

    def speed(self) -> None:
        """Whole commands, in alternating runs."""
        times = [(seconds(self.write_ours), seconds(self.write_theirs)) for _ in range(11)]
        show("seconds to write", *map(statistics.median, zip(*times, strict=True)))
        show("MB", *(path.stat().st_size / 1e6 for path in (self.ours, self.theirs)))

    def quality(self) -> None:
        ours = self.our_eval(self.base)
        show("perplexity of F16", ours["perplexity"], self.their_eval(self.base, "Final estimate: PPL ="))

        calibration, imatrix = self.folder / "calibration", self.folder / "imatrix.gguf"
        calibration.write_text(self.pages[len(self.pages) // 2 :], encoding="utf-8")
        self.llama("imatrix", "-m", self.base, "-f", calibration, "--chunks", self.options.chunks, "-o", imatrix)
        for label, flags in (("", ()), (", with --imatrix", ("--imatrix", imatrix))):
            self.write_ours(*flags)
            self.write_theirs(*flags)
            ours, theirs = map(self.their_divergence, (self.ours, self.theirs))
            show(f"KL of {self.options.type}{label}", ours, theirs)
        show(
            "that last file, by each scorer",
            self.our_eval(self.theirs, "--base", self.base)["base"]["kl_divergence"],
            theirs,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--type", default="Q4_K_M")
    parser.add_argument("--chunks", type=int, default=12, help="windows of 512 tokens")
    parser.add_argument("--only", choices=("speed", "quality"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(options, Path(folder))
        print(f"{'':<32}{'ggtool':>12}{'llama.cpp':>12}{'ratio':>8}")
        if options.only != "quality":
            comparison.speed()
        if options.only != "speed":
            comparison.quality()


if __name__ == "__main__":
    main()
