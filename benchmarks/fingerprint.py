"""Print hashes of what ggtool writes and serves. Two systems that agree to the bit print the same lines.

It works in a folder whose name has spaces and letters outside ASCII, with a cache of its own there.
"""

import argparse
import hashlib
import json
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from support.files import HEAD, TRUNK, sha256
from support.processes import ggtool, post, server

PROMPT = "Repeat this list twice: Zoë, café, naïve, Ångström, one, two, three, four, five, six.\n1. Zoë, café, naïve,"


def print_written(source: Path, type_names: list[str]) -> None:
    for name in type_names:
        ggtool("quantize", source, "--type", name, "-o", output := Path(f"é {name}.gguf"))
        print(f"quantize {source.name} {name}", sha256(output), flush=True)


def print_served(model: Path, drafter: str) -> None:
    with server("-m", model, "--backend", "cpu", "-t", 2, "--spec-type", drafter) as http:
        reply = post(http, "/completion", prompt=PROMPT, n_predict=128, n_probs=10, temperature=0, ignore_eos=True)
    scores = [(top["id"], top["logprob"]) for row in reply["completion_probabilities"] for top in row["top_logprobs"]]
    digest = hashlib.sha256(json.dumps([reply["content"], scores]).encode()).hexdigest()
    print(f"serve {model.name} {drafter}: {len(scores)} log-probabilities", digest, flush=True)
    print(f"{reply['timings'].get('draft_n_accepted', 0)} drafted tokens were accepted", file=sys.stderr)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="Zoë's 模型 ") as folder, chdir(folder):
        os.environ["GGTOOL_CACHE"] = str(Path(folder, "cache"))
        ggtool("graft", TRUNK, "--head", HEAD, "-o", grafted := Path("grafted.gguf"))
        print("graft", sha256(grafted), flush=True)
        print_written(grafted, ["Q2_0"])
        demo = Path(ggtool("pull", "--recipe", "demo").stdout.strip())
        print("convert", sha256(demo), flush=True)
        print_written(demo, ["Q4_0", "Q4_K_M"])
        for model, drafter in ((grafted, "none"), (grafted, "draft-mtp"), (demo, "none"), (demo, "ngram-mod")):
            print_served(model, drafter)


if __name__ == "__main__":
    main()
