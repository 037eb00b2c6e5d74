"""`/metrics`, under llama-server's names so that its dashboards work."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ggtool.engine.status import Status

# A counter whose name lacks the ending that the library would give it.
_LONGEST = """\
# HELP llamacpp:n_tokens_max The longest sequence so far.
# TYPE llamacpp:n_tokens_max counter
llamacpp:n_tokens_max %d
"""


@dataclass(frozen=True)
class _Collector:
    status: Status

    def collect(self) -> Iterator[Metric]:
        status, totals = self.status, self.status.totals
        rates, rounds = totals.report(), status.rounds
        for name, about, count in (
            ("prompt_tokens", "Prompt tokens read, less the cached ones.", totals.n_prompt),
            ("prompt_tokens_cached", "Prompt tokens taken from the cache.", totals.n_cached),
            ("prompt_seconds", "Time spent on prompts.", totals.prompt_seconds),
            ("tokens_predicted", "Tokens generated.", totals.n_predicted),
            ("tokens_predicted_seconds", "Time spent generating.", totals.predicted_seconds),
            ("n_decode", "Passes of the model.", status.n_passes),
            ("spec_decode_num_draft_tokens", "Tokens drafted.", totals.n_drafted),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that were kept.", totals.n_accepted),
            ("spec_decode_num_drafts", "Drafts that were verified.", rounds.n_drafts),
        ):
            yield CounterMetricFamily(f"llamacpp:{name}", about, count)
        for name, about, level in (
            ("prompt_tokens_seconds", "Prompt tokens a second, since the start.", rates["prompt_per_second"]),
            ("predicted_tokens_seconds", "Generated tokens a second, since the start.", rates["predicted_per_second"]),
            ("requests_processing", "Requests in a slot.", status.n_processing),
            ("requests_deferred", "Requests waiting for a slot.", status.n_waiting),
            ("n_busy_slots_per_decode", "Slots in a pass, on average.", rounds.n_busy_slots / max(1, status.n_passes)),
        ):
            yield GaugeMetricFamily(f"llamacpp:{name}", about, level)
        name = "llamacpp:spec_decode_num_accepted_tokens_per_pos"
        by_place = CounterMetricFamily(name, "Drafted tokens that were kept, by their place.", labels=["position"])
        for place, count in enumerate(filter(None, rounds.n_accepted_at)):
            by_place.add_metric([str(place)], count)
        yield by_place


def metrics_text(status: Status) -> bytes:
    return generate_latest(_Collector(status)) + (_LONGEST % status.rounds.longest).encode()
