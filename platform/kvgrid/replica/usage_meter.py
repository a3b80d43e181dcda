"""Counts what the engine does for one request, whichever API it came by and however it ends."""

from collections import Counter
from contextvars import ContextVar

from kvgrid.engine.admission import Admission, CacheReport, current_admission
from kvgrid.engine.patches.samples import Sample
from kvgrid.engine.prefill_meter import PrefillMeter
from kvgrid.engine.token_counts import BYPASSED, TokenCounts
from kvgrid.relay.channel import Usage
from kvgrid_cache.types.chunk import Tier


class UsageMeter:
    """The usage of one HTTP call. The replica puts it in `current_meter`, where `note_sample` finds it."""

    def __init__(self, admission: Admission, prefill_meter: PrefillMeter) -> None:
        self._admission = admission
        self._prefill_meter = prefill_meter
        self.samples: list[Sample] = []
        self._beam_usage: Usage | None = None
        self._prefilled = 0
        self._counts: list[TokenCounts] = []
        """As they were when `_prefilled` samples had been prefilled. Counting a long prompt takes a millisecond."""

    def take_beam_usage(self, prompt_tokens: int, output_tokens: int) -> None:
        """A beam search counts as its answer says. The engine sees a new prompt for every beam and step."""
        self._beam_usage = Usage(missed={BYPASSED: prompt_tokens}, output_tokens=output_tokens)

    def token_counts(self) -> list[TokenCounts]:
        """One for each prompt that has been prefilled."""
        prefilled = sum(sample.is_prefilled for sample in self.samples)
        if prefilled != self._prefilled:
            self._prefilled = prefilled
            self._counts = self._admission.token_counts() + self._pooled_counts()
        return self._counts

    def report(self) -> CacheReport:
        """The admission's report, with the prompts that pass no admission added."""
        report = self._admission.report()
        for counts in self._pooled_counts():
            report["cached"][Tier.HBM.value] += counts.cached.total()
            report["missed"][BYPASSED] = report["missed"].get(BYPASSED, 0) + counts.missed.total()
        return report

    def usage(self) -> Usage | None:
        """So far. None if nothing of the call has reached the engine."""
        if not self.samples:
            return None
        if self._beam_usage is not None:
            return self._beam_usage
        cached: Counter[str] = Counter()
        missed: Counter[str] = Counter()
        saved_s = 0.0
        cost = self._prefill_meter.cost
        for counts in self.token_counts():
            cached.update(counts.cached)
            missed.update(counts.missed)
            saved_s += cost.seconds(0, counts.cached.total()) if cost else 0.0
        output_tokens = sum(sample.output_tokens for sample in self.samples)
        return Usage(dict(cached), dict(missed), output_tokens, saved_s)

    def _pooled_counts(self) -> list[TokenCounts]:
        """A prompt for an embedding can hit only the engine's own cache."""
        counts = []
        for sample in self.samples:
            if sample.is_pooled and sample.is_prefilled:
                cached: Counter[str] = Counter({Tier.HBM: sample.cached_tokens})
                missed = Counter({BYPASSED: sample.prompt_tokens - sample.cached_tokens})
                counts.append(TokenCounts(+cached, +missed))
        return counts


current_meter: ContextVar[UsageMeter | None] = ContextVar("kvgrid_meter", default=None)
"""The meter of the HTTP call that this task serves."""


def note_sample(sample: Sample) -> None:
    """Gives a request that enters the engine to its call's meter. A split's front has no admission, and is left out."""
    meter = current_meter.get()
    if meter is not None and current_admission.get() is not None:
        meter.samples.append(sample)
