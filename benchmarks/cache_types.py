"""What each KV cache type costs a real model, as KL divergence from an f16 cache, beside llama.cpp's q4_0 cache.

    python benchmarks/cache_types.py MODEL.gguf [--llama /where/llama.cpp/bin]

`ggtool eval` and llama-perplexity score the second half of each window of 2,048 tokens. The ordinary text is Python's
help pages. In the recall text each half of a window is the same list of random words, so that every scored token
must be copied from 1,024 positions back.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from ggtool.formats.gguf_read import read_gguf
from ggtool.system import physical_cores
from ggtool.text.tokenizer import Tokenizer

WINDOW = 2048


def ordinary_text() -> str:
    return "\n".join(topics[name] for name in sorted(topics))


def recall_text(model: Path, n_windows: int) -> str:
    """Return words of one token each. llama-perplexity wants at least two windows."""
    tokenizer, rng = Tokenizer(read_gguf(model).metadata), random.Random(0)
    candidates = sorted(set(re.findall(r" [a-z]{3,}", ordinary_text())))
    words = [word for word in candidates if len(tokenizer.encode(word)) == 1]
    return "".join("".join(rng.sample(words, WINDOW // 2)) * 2 for _ in range(n_windows + 1))


def run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def ours(options: argparse.Namespace, text: Path, types: str) -> str:
    key_type, _, value_type = types.partition("/")
    flags = ("-ctk", key_type, "-ctv", value_type or key_type, "-c", WINDOW, "--chunks", options.chunks, "--json")
    flags += ("-t", options.threads)
    output = run(sys.executable, "-m", "ggtool", "eval", options.model, "--base", options.model, "-f", text, *flags)
    base = json.loads(output.stdout)["base"]
    divergence = f"{base['kl_divergence']:.4f} ± {base['kl_divergence_error']:.4f}"
    return f"{divergence}, same top token {base['same_top_token']:.1%}, perplexity with f16 {base['perplexity']:.2f}"


def theirs(options: argparse.Namespace, text: Path) -> str:
    command = [options.llama / "llama-perplexity", "-m", options.model, "-f", text, "-c", WINDOW, "-fa", "on"]
    command += ["-t", options.threads, "--chunks", options.chunks, "--kl-divergence-base", text.with_suffix(".logits")]
    run(*command)
    result = run(*command, "--kl-divergence", "-ctk", "q4_0", "-ctv", "q4_0")
    output = result.stdout + result.stderr
    mean, error = map(float, re.findall(r"Mean\s+KLD:\s*([\d.]+)\D+([\d.]+)", output)[0])
    same = float(re.findall(r"Same top p:\s*([\d.]+)", output)[0])
    return f"{mean:.4f} ± {error:.4f}, same top token {same:.1f}%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--types", nargs="*", default=["q4_0", "q4_0/q3_0", "q3_0"], help="TYPE, or KEYS/VALUES")
    parser.add_argument("--texts", nargs="+", choices=("ordinary", "recall"), default=["ordinary", "recall"])
    parser.add_argument("--chunks", type=int, default=2, help="windows of each text")
    parser.add_argument("--threads", type=int, default=physical_cores())
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.texts:
            text = Path(folder) / name
            content = ordinary_text() if name == "ordinary" else recall_text(options.model, options.chunks)
            text.write_text(content, encoding="utf-8")
            for types in options.types:
                print(f"{name:<10}{types:<16}{ours(options, text, types)}", flush=True)
            if options.llama:
                print(f"{name:<10}{'llama.cpp q4_0':<16}{theirs(options, text)}", flush=True)


if __name__ == "__main__":
    main()
