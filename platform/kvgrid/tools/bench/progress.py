"""The line that shows how a run is going."""

from collections import deque
from statistics import median

from rich.console import Console
from rich.live import Live
from rich.text import Text

from kvgrid.tools.bench.journal import Sample

_LINE_INTERVAL_S = 30.0
_RECENT_REQUESTS = 100


class Progress:
    """Shows a run's counts: live on a terminal, and otherwise as a new line every 30 s."""

    def __init__(self, console: Console, title: str, requests: int | None, duration_s: float | None) -> None:
        """`requests` and `duration_s` are the run's limits, if it has any."""
        self._console = console
        self._title = title
        self._requests = requests
        self._duration_s = duration_s
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._recent: deque[Sample] = deque(maxlen=_RECENT_REQUESTS)
        self._next_line_s = _LINE_INTERVAL_S
        self._done = 0
        self.failed = 0

    def __enter__(self) -> "Progress":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def count(self, sample: Sample) -> None:
        self._done += 1
        self._recent.append(sample)
        if sample.error:
            self.failed += 1
            if self.failed == 1:
                self._console.print(f"{self._title}: a request failed: {sample.error}", style="yellow")

    def show(self, elapsed_s: float, in_flight: int, last: bool = False) -> None:
        if self._console.is_terminal and not last:
            self._live.update(Text(self._describe(elapsed_s, in_flight)), refresh=True)
        elif last or elapsed_s >= self._next_line_s:
            self._next_line_s = elapsed_s + _LINE_INTERVAL_S
            self._console.print(self._describe(elapsed_s, in_flight))

    def _describe(self, elapsed_s: float, in_flight: int) -> str:
        of_duration = f"/{self._duration_s:g}" if self._duration_s else ""
        of_requests = f"/{self._requests}" if self._requests else ""
        parts = [
            f"{self._title}: {elapsed_s:.0f}{of_duration} s",
            f"{self._done}{of_requests} requests",
            f"{in_flight} in flight",
            f"{self.failed} failed",
        ]
        ttfts = [sample.ttft_s for sample in self._recent if sample.ttft_s]
        if ttfts:
            parts.append(f"recent TTFT {median(ttfts):.2f} s")
        with_hit_counts = [sample for sample in self._recent if sample.cached]
        if with_hit_counts:
            cached_tokens = sum(sample.cached_tokens for sample in with_hit_counts)
            prompt_tokens = sum(sample.prompt_tokens for sample in with_hit_counts)
            parts.append(f"hits {cached_tokens / prompt_tokens:.0%}")
        return ", ".join(parts)
