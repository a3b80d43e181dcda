"""Shows how a run is going: live on a terminal, and otherwise a line now and then."""

from collections import deque
from statistics import median

from rich.console import Console
from rich.live import Live
from rich.text import Text

from kvgrid.tools.bench.journal import Sample

_LINE_INTERVAL_S = 30.0
_RECENT_REQUESTS = 100


class Progress:
    def __init__(self, console: Console, title: str, requests: int | None, duration_s: float | None) -> None:
        self._console, self._title, self._requests, self._duration_s = console, title, requests, duration_s
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._recent: deque[Sample] = deque(maxlen=_RECENT_REQUESTS)
        self._next_line_s = _LINE_INTERVAL_S
        self._done = self.failed = 0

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
        parts = [
            f"{self._title}: {elapsed_s:.0f}{f'/{self._duration_s:g}' if self._duration_s else ''} s",
            f"{self._done}{f'/{self._requests}' if self._requests else ''} requests",
            f"{in_flight} in flight",
            f"{self.failed} failed",
        ]
        if ttfts := [sample.ttft_s for sample in self._recent if sample.ttft_s]:
            parts.append(f"recent TTFT {median(ttfts):.2f} s")
        if counted := [(sum(sample.cached.values()), sample.prompt_tokens) for sample in self._recent if sample.cached]:
            parts.append(f"hits {sum(hit for hit, _ in counted) / sum(tokens for _, tokens in counted):.0%}")
        if self._console.is_terminal and not last:
            self._live.update(Text(", ".join(parts)), refresh=True)
        elif last or elapsed_s >= self._next_line_s:
            self._next_line_s = elapsed_s + _LINE_INTERVAL_S
            self._console.print(", ".join(parts))
