"""The answer of /cache/explain, in words."""

from collections.abc import Iterator

from kvgrid.gateway.admin.answers import ExplainAnswer, Holder, RouteCandidate
from kvgrid.tools.admin.names import short_node_id
from kvgrid.units import seconds


def explanation(answer: ExplainAnswer) -> Iterator[str]:
    """Yields the lines that `kvgrid cache explain` prints."""
    tokens = answer["prompt_tokens"]
    chunk_tokens = answer["chunk_tokens"]
    yield f"{tokens:,} tokens for {answer['model']}, tenant {answer['tenant']}, in chunks of {chunk_tokens}."

    for stretch in answer["prefix"]:
        holders = ", ".join(_describe_holder(holder) for holder in stretch["held_by"])
        yield _token_range(stretch["start"], stretch["end"], holders or "nowhere")
    remainder = tokens % chunk_tokens
    if remainder:
        yield _token_range(tokens - remainder, tokens, "less than a chunk, which only an engine's own cache keeps")

    summary = f"{answer['restorable_tokens']:,} tokens can be restored from DRAM or disk."
    if answer["evicted_tokens"]:
        summary += f" The next {answer['evicted_tokens']:,} were evicted."
    yield summary

    route = answer["route"]
    yield f"It would go to {route['replica'] or 'any replica'}: {route['why']}."
    for candidate in route["candidates"]:
        yield _describe_candidate(candidate)


def _token_range(start: int, end: int, where: str) -> str:
    return f"  {start:>9,} to {end:<9,} {where}"


def _describe_holder(holder: Holder) -> str:
    if holder["tier"] == "remote":
        return "the shared tier"
    name = holder.get("replica") or short_node_id(holder["node"])
    return f"{holder['tier']} of {name}"


def _describe_candidate(candidate: RouteCandidate) -> str:
    queue = seconds(candidate["queue_s"])
    restore = seconds(candidate["restore_s"])
    prefill = seconds(candidate["prefill_s"])
    times = f"queue {queue} + restore {restore} + prefill {prefill}"
    return f"  {candidate['replica']}  {times}, with {candidate['hbm_tokens']:,} tokens in HBM"
