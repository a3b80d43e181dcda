"""The answer of /cache/explain, in words."""

from collections.abc import Iterator
from typing import Any

from kvgrid import units


def explanation(answer: dict[str, Any]) -> Iterator[str]:
    tokens, size, route = answer["prompt_tokens"], answer["chunk_tokens"], answer["route"]
    yield f"{tokens:,} tokens for {answer['model']}, tenant {answer['tenant']}, in chunks of {size}."
    for stretch in answer["prefix"]:
        places = [f"{place['tier']} of {place.get('replica') or place['node'][:12]}" for place in stretch["held_by"]]
        yield f"  {stretch['start']:>9,} to {stretch['end']:<9,} {', '.join(places) or 'nowhere'}"
    if rest := tokens % size:
        yield f"  {tokens - rest:>9,} to {tokens:<9,} less than a chunk, which only an engine's own cache keeps"
    evicted = f" The next {answer['evicted_tokens']:,} were evicted." if answer["evicted_tokens"] else ""
    yield f"{answer['restorable_tokens']:,} tokens can be restored from DRAM or disk.{evicted}"
    yield f"It would go to {route['replica'] or 'any replica'}: {route['why']}."
    for candidate in route["candidates"]:
        times = " + ".join(
            f"{part} {units.seconds(candidate[f'{part}_s'])}" for part in ("queue", "restore", "prefill")
        )
        yield f"  {candidate['replica']}  {times}, with {candidate['hbm_tokens']:,} tokens in HBM"
