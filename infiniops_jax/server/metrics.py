"""What `/metrics` reports, in Prometheus's format."""

from collections.abc import Callable, Iterator

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.process_collector import ProcessCollector

from infiniops_jax.llama import Stats

_PREFIX = "infiniops_"
_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5)]
_GAUGES = {
    "running_requests": "Requests that have a row in the engine's steps.",
    "waiting_requests": "Requests that wait for a row or for pages.",
    "kv_cache_pages_in_use": "Pages that requests hold.",
    "kv_cache_pages": "Pages of the KV cache.",
}
_COUNTERS = {
    "prefix_cache_queries": "Tokens that were looked for in the prefix cache.",
    "prefix_cache_hits": "Tokens that were found there.",
    "preemptions": "Times that a request gave up its pages.",
    "draft_tokens": "Tokens that were drafted, and then verified.",
    "accepted_tokens": "Draft tokens that were accepted.",
}
# The fields of `Stats` whose metrics have other names in vLLM.
_RENAMED = {name: f"spec_decode_num_{name}" for name in ("draft_tokens", "accepted_tokens")}


class Metrics:
    """One server's metrics. `stats` gives the engine's counts, or `None` while there is no engine."""

    def __init__(self, open_requests: Callable[[], int], stats: Callable[[], Stats | None]) -> None:
        self._open_requests, self._stats = open_requests, stats
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(_PREFIX + name, meaning, buckets=_SECONDS, registry=registry)

        self.responses = counter("http_responses", "Responses, by status.", "status")
        self.finished = counter("finished_requests", "Requests that have ended, by reason.", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were accepted.")
        self.new_tokens = 0  # A `Counter` would take a lock for each event.
        self.first_token_seconds = histogram("first_token_seconds", "From arrival to a prompt's first token.")
        self.request_seconds = histogram("request_seconds", "From arrival to a request's last token.")
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """The registry calls this for each scrape."""
        meaning = "Requests that count towards the queue's limit."
        yield GaugeMetricFamily(_PREFIX + "open_requests", meaning, self._open_requests())
        yield CounterMetricFamily(_PREFIX + "generated_tokens", "Tokens of answers.", self.new_tokens)
        if stats := self._stats():
            for family, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
                for name, text in meanings.items():
                    yield family(_PREFIX + _RENAMED.get(name, name), text, getattr(stats, name))

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
