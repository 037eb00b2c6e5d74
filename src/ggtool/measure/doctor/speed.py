"""The Drafts and Speed checks."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from ggtool.engine.request import ContextExceededError, Request, Timings
from ggtool.formats.gguf_read import Gguf
from ggtool.measure.doctor.answers import chat_without_thought
from ggtool.measure.doctor.exactness import run_together
from ggtool.measure.doctor.pace import Pace
from ggtool.measure.doctor.verdict import Verdict, judged
from ggtool.measure.verify import LEAST_ACCEPTANCE
from ggtool.measure.workloads import WORKLOADS
from ggtool.prompting.chat import prepare_chat
from ggtool.resolve.loaded_model import LoadedModel
from ggtool.resolve.preparation import layout_for
from ggtool.weights.architecture import head_names
from ggtool.weights.tables import is_table


def _workload_request(model: LoadedModel, text: str, n_tokens: int) -> Request:
    request = Request([], replace(model.sampling, seed=1), n_tokens, cache_prompt=False)
    if model.template_source:
        return prepare_chat(model, chat_without_thought([text]), request)[0].request
    model.room_after(len(prompt := model.tokenizer.encode(text, add_bos=True)))
    return replace(request, prompt=prompt)


def time_workloads(model: LoadedModel, pace: Pace) -> dict[str, Timings]:
    """Answer each workload as the server would. After the first, one whose prompt would take too long is left out."""
    timed: dict[str, Timings] = {}
    for name, text in WORKLOADS.items():
        try:
            request = _workload_request(model, text, pace.n_reply(8, 256))
        except ContextExceededError:
            continue
        if not timed or pace.affords(len(request.prompt), n_steps=2):
            timed[name] = run_together(model.engine, [request])[0].timings
    return {name: timings for name, timings in timed.items() if timings.n_rounds}


def _tokens_a_round(replies: Collection[Timings]) -> float:
    return sum(each.n_predicted - 1 for each in replies) / sum(each.n_rounds for each in replies)


def check_drafts(served: Mapping[str, Timings], alone: Collection[Timings]) -> Verdict:
    """Judge the head or drafter by its replies `alone`. As served, copies hide it, and `auto` may not use it."""
    figures = {name: _tokens_a_round([timings]) for name, timings in served.items()}
    summary = "tokens a round: " + ", ".join(f"{name} {n_tokens:.2f}" for name, n_tokens in figures.items())
    if not alone:
        return Verdict("Drafts", "noted", f"{summary}; no head or drafter was judged", figures)
    n_tokens, least = _tokens_a_round(alone), 1 + LEAST_ACCEPTANCE
    summary += f"; the head or drafter alone {n_tokens:.2f}, of at least {least}"
    advice = "it does not predict this model; graft the model's own head or name its drafter, or use --spec-type none"
    return judged("Drafts", n_tokens >= least, summary, figures | {"drafter_alone": n_tokens}, advice)


def pass_bytes(file: Gguf, backend: str) -> int:
    """Return the bytes of the matrices that one pass of the trunk reads, in the back end's own layout."""
    layout, in_head = layout_for(backend), set(head_names(file))
    read = (tensor for name, tensor in file.tensors.items() if name not in in_head and not is_table(file, name))
    matrices = (tensor for tensor in read if len(tensor.shape) == 2 and not tensor.name.endswith("conv1d.weight"))
    return sum(math.prod(layout.shape(matrix)) if layout else matrix.n_bytes for matrix in matrices)


def check_speed(pace: Pace, drafted: Collection[Timings], n_pass_bytes: int, read_rate: float) -> Verdict:
    """Give each speed beside the share of the device's read rate that its passes spend on the trunk's weights."""
    speeds = {  # tokens a second, and tokens a pass
        "prefill": (1 / pace.prompt_token_seconds, float(pace.n_timed)),
        "plain": (1 / pace.reply_token_seconds, 1.0),
    }
    if drafted:
        n_tokens = sum(each.n_predicted - 1 for each in drafted)
        speeds["drafted"] = (n_tokens / sum(each.predicted_seconds for each in drafted), _tokens_a_round(drafted))
    figures: dict[str, float] = {"read_bytes_per_second": read_rate, "prefill_tokens": pace.n_timed}
    parts = []
    for name, (rate, n_each) in speeds.items():
        share = rate / n_each * n_pass_bytes / read_rate if read_rate else 0
        figures |= {f"{name}_tokens_per_second": rate, f"{name}_share_of_read_rate": share}
        parts.append(f"{name} {rate:.1f} tok/s" + f" ({share:.0%})" * bool(read_rate))
    of_rate = f"; the shares are of the {read_rate / 1e9:.1f} GB/s that this device reads" * bool(read_rate)
    return Verdict("Speed", "noted", ", ".join(parts) + of_rate, figures)
