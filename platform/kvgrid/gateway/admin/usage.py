"""Turns the usage totals into the answer of /cache/usage, and into their part of /cache/status."""

from collections.abc import Iterable, Mapping

from kvgrid.gateway.admin.answers import HistoryStep, TenantTotals, UsageAnswer, UsageCounts, UsageStatus
from kvgrid.gateway.usage.ledger import Ledger, Tally, current_step
from kvgrid.replica.status import COMPUTED, HISTORY_STEP_S, HISTORY_STEPS
from kvgrid_cache.types.chunk import Tier

_TIERS = [tier.value for tier in Tier]


def usage_answer(total: Ledger, tenants: Iterable[str]) -> UsageAnswer:
    """Lists exactly these tenants, with zeros for one that has used nothing."""
    totals = {name: _tenant_totals(total.tenants.get(name, {})) for name in sorted(tenants)}
    return UsageAnswer(since=total.since, tenants=totals)


def usage_status(total: Ledger) -> UsageStatus:
    return UsageStatus(
        **usage_answer(total, total.tenants),
        cached=_by_tier(total.cached),
        missed=total.missed,
        prefill_saved_s=total.prefill_saved_s,
    )


def history(total: Ledger) -> list[HistoryStep]:
    """Every step up to the current one, oldest first."""
    last = current_step()
    first = last - (HISTORY_STEPS - 1) * HISTORY_STEP_S
    steps = []
    for start in range(first, last + 1, HISTORY_STEP_S):
        counts = total.history.get(start, {})
        steps.append({"at": start, **_by_tier(counts), COMPUTED: counts.get(COMPUTED, 0)})
    return steps


def _tenant_totals(models: Mapping[str, Tally]) -> TenantTotals:
    all_models = Tally()
    for tally in models.values():
        all_models.add(tally)
    return TenantTotals(**_counts(all_models), models={model: _counts(models[model]) for model in sorted(models)})


def _counts(tally: Tally) -> UsageCounts:
    return UsageCounts(
        requests=tally.requests,
        prompt_tokens=tally.prompt_tokens,
        cached_tokens=sum(tally.cached.values()),
        output_tokens=tally.output_tokens,
        cached=_by_tier(tally.cached),
    )


def _by_tier(counts: Mapping[str, int]) -> dict[str, int]:
    return {tier: counts.get(tier, 0) for tier in _TIERS}
