"""Compare lm-evaluation-harness's log-likelihoods from a served model with those that it gets from transformers.

    python benchmarks/harness_scores.py --lm-eval PATH

Install `lm-eval[api]`, transformers and accelerate in an environment of their own, and give its `lm-eval` program.
The task is a few questions of arithmetic, written to a local file, each with four answers and two worked examples.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from serving import COMMAND, server

TOLERANCE = 0.01


def write_task(folder: Path, n_questions: int) -> None:
    rng, lines = random.Random(0), []
    for _ in range(n_questions):
        had, bought, thing = rng.randint(2, 40), rng.randint(2, 40), rng.choice(["nails", "pears", "stamps", "lamps"])
        counts = rng.sample([had + bought, had + bought + 1, had, had * bought + 2], 4)
        question = f"A shop has {had} {thing}, and buys {bought} more. How many does it have now?"
        answers = [f"It has {count} {thing}." for count in counts]
        lines.append(json.dumps({"question": question, "answers": answers, "right": counts.index(had + bought)}))
    (folder / "questions.jsonl").write_text("\n".join(lines))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "num_fewshot": 2,
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "answers",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "sums.yaml").write_text(json.dumps(task))  # JSON is YAML too


def log_likelihoods(program: str, folder: Path, kind: str, arguments: str) -> list[float]:
    """Run the task, and return the score of every answer, in order."""
    command = [program, "--model", kind, "--model_args", arguments, "--tasks", "sums", "--include_path", str(folder)]
    subprocess.run([*command, "--device", "cpu", "--log_samples", "--output_path", str(folder / kind)], check=True)
    (log,) = (folder / kind).rglob("samples_*.jsonl")
    samples = sorted(map(json.loads, log.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    return [float(score) for sample in samples for score, _ in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lm-eval", required=True, metavar="PATH")
    parser.add_argument("--repository", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name), options.questions)
        model = folder / "f32.gguf"
        subprocess.run([*COMMAND, "quantize", f"hf:{options.repository}", "--type", "F32", "-o", model], check=True)
        with server("-m", model, "-c", 2048) as (port, _):
            address = f"model={options.repository},base_url=http://127.0.0.1:{port}/v1/completions"
            ours = log_likelihoods(options.lm_eval, folder, "local-completions", address)
        theirs = log_likelihoods(options.lm_eval, folder, "hf", f"pretrained={options.repository},dtype=float32")
    worst = max(abs(own / other - 1) for own, other in zip(ours, theirs, strict=True))
    print(f"{len(ours)} log-likelihoods differ from those of transformers by at most {worst:.3%}")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
