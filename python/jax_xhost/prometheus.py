"""Metrics for Prometheus. It needs `pip install 'jax-xhost[prometheus]'`.

prometheus_client.REGISTRY.register(jax_xhost.prometheus.Collector())
prometheus_client.start_http_server(9100)
"""

import collections
import itertools
from collections.abc import Iterator

try:
    from prometheus_client import registry
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jax_xhost.prometheus needs prometheus_client: pip install 'jax-xhost[prometheus]'",
        name=error.name,
    ) from error

from jax_xhost._publishing import _publisher_loop
from jax_xhost._runtime import _lifecycle, _tallies

__all__ = ["Collector"]


class Collector(registry.Collector):
    """This process's transfers, fetches and subscribers. It does nothing until it is scraped."""

    def collect(self) -> Iterator[Metric]:
        """Yields the current metrics. `prometheus_client` calls it at each scrape."""
        yield from _ended()
        yield from _pending()
        yield from _subscribers()


def _ended() -> Iterator[Metric]:
    labels = _tallies.Key._fields
    transfers = CounterMetricFamily(
        "jax_xhost_transfers", "Sends, receives, copies and fetches that have ended.", labels=labels
    )
    moved = CounterMetricFamily(
        "jax_xhost_bytes", "Bytes moved by sends, receives and copies that ended.", labels=labels
    )
    by_direction: dict[str, _tallies.Tally] = collections.defaultdict(_tallies.Tally)
    for key, tally in _lifecycle.tallies().items():
        transfers.add_metric(key, sum(tally.counts))
        if key.direction != "fetch":  # Its bytes are those of its receives.
            moved.add_metric(key, tally.bytes)
        by_direction[key.direction] += tally

    durations = HistogramMetricFamily(
        "jax_xhost_duration_seconds", "From the call to its end.", labels=["direction"]
    )
    bounds = [*map(str, _tallies.BOUNDS), "+Inf"]
    for direction, tally in by_direction.items():
        buckets = list(zip(bounds, itertools.accumulate(tally.counts), strict=True))
        durations.add_metric([direction], buckets, tally.seconds)
    yield from (transfers, moved, durations)


def _pending() -> Iterator[Metric]:
    labels = ["peer", "direction"]
    count = GaugeMetricFamily("jax_xhost_pending", "Transfers that have not ended.", labels=labels)
    longest = GaugeMetricFamily(
        "jax_xhost_idle_seconds", "The longest that one of those has stood still.", labels=labels
    )
    idle: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    for entry in _lifecycle.pending():
        idle[entry["process_name"], entry["direction"]].append(entry["idle"])
    for key, times in idle.items():
        count.add_metric(key, len(times))
        longest.add_metric(key, max(times))
    yield from (count, longest)


def _subscribers() -> Iterator[Metric]:
    labels = ["publisher", "subscriber", "address"]  # Two subscribers may have one name.
    newest = GaugeMetricFamily(
        "jax_xhost_published_version", "The newest version.", labels=["publisher"]
    )
    lag = GaugeMetricFamily(
        "jax_xhost_subscriber_lag_versions",
        "The newest version less the last that the subscriber has fetched.",
        labels=labels,
    )
    idle = GaugeMetricFamily(
        "jax_xhost_subscriber_idle_seconds",
        "How long its fetch has stood still since it was given a version, or 0.",
        labels=labels,
    )
    for address, status in _publisher_loop.statuses().items():
        if status.version is not None:
            newest.add_metric([address], status.version)
        for subscriber in status.subscribers:
            key = address, subscriber.name, subscriber.address
            idle.add_metric(key, subscriber.idle)
            if status.version is not None and subscriber.version is not None:
                lag.add_metric(key, status.version - subscriber.version)
    yield from (newest, lag, idle)
