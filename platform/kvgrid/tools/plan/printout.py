"""A plan as people read it."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvgrid.units import number, percent, seconds, size


def print_plan(plan: dict[str, Any], console: Console) -> None:
    def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        shown = Table(*(Column(heading, justify="right") for heading in headings), box=box.SIMPLE_HEAD, padding=0)
        for row in rows:
            shown.add_row(*row)
        console.print(shown)

    rate = f", {number(plan['requests_per_s'])} a second" if plan["requests_per_s"] else ""
    console.print(f"{plan['requests']:,} requests{rate}, with {plan['prompt_tokens']:,} prompt tokens.")
    console.print(
        f"The average request has {number(plan['prompt_tokens'] / plan['requests'])} tokens in and "
        f"{number(plan['output_tokens'] / plan['requests'])} out. "
        f"The longest prompt has {plan['longest_prompt_tokens']:,}."
    )
    in_bytes = f" ({size(plan['working_set_bytes'])})" if "model" in plan else ""
    console.print(f"The working set is {plan['working_set_tokens']:,} tokens{in_bytes}.")
    console.print(
        f"A cache without limit hits {plan['ideal_hit_rate']:.2%}. LRU over {plan['block_tokens']}-token blocks hits:"
    )
    sizes = "model" in plan
    table(
        ["Tokens", *(["Size"] if sizes else []), "Hit rate"],
        (
            [
                f"{point['capacity_tokens']:,}",
                *([size(point["capacity_bytes"])] if sizes else []),
                f"{point['hit_rate']:.2%}",
            ]
            for point in plan["curve"]
        ),
    )
    if not sizes:
        console.print("Add --model for sizes in bytes, and for advice.")
        return
    for line in _model_lines(plan["model"]):
        console.print(line)
    if "prefill" in plan:
        table(["Prompt tokens", "First token"], ([f"{p['tokens']:,}", seconds(p["seconds"])] for p in plan["prefill"]))
    for line in _speed_lines(plan):
        console.print(line)
    console.print(f"\n{plan['advice']['verdict']}", style="bold")
    for line in _advice_lines(plan["advice"]):
        console.print(f"  {line}")
    if runs := plan.get("simulated"):
        console.print(
            f"\nSimulated, with {runs[0]['replicas_per_node']} replica(s) a node, prefill from "
            f"{number(runs[0]['prefill_tokens_per_s'])} tokens/s, drives at {size(runs[0]['disk_bytes_per_s'])}/s and "
            f"links at {size(runs[0]['network_bytes_per_s'])}/s. Above 100% load, queues grow without end."
        )
        headings = ["Nodes", "Routing", "DRAM", "Disk", "Hits", "in HBM", "TTFT p50", "p95", "Load"]
        table(headings, map(_simulated_row, runs))


def _model_lines(model: dict[str, Any]) -> Iterable[str]:
    yield f"The model ({model['attention']}, {model['kv_dtype']}) takes {size(model['bytes_per_token'])} of KV a token."
    if model["window_tokens"]:
        windowed = size(model["window_bytes_per_token"])
        yield f"Of that, {windowed} is kept only for a prompt's last {model['window_tokens']:,} tokens."
    yield from model["notes"]


def _speed_lines(plan: dict[str, Any]) -> Iterable[str]:
    if drive := plan.get("drive"):
        yield (
            f"While writing {size(drive['write_bytes_per_s'])}/s, the drive reads "
            f"{size(drive['read_bytes_per_s'])}/s. A chunk of {size(drive['chunk_bytes'])} takes "
            f"{seconds(drive['p50_read_s'])} at p50 and {seconds(drive['p99_read_s'])} at p99."
        )
        if not drive["direct_io"]:
            yield "Its file system has no O_DIRECT, so these figures may be the page cache's."
    if "crossover_tokens" in plan:
        tokens = plan["crossover_tokens"]
        yield f"Restoring from it beats recomputing {f'from {tokens:,} tokens on' if tokens else 'at no length'}."


def _advice_lines(advice: dict[str, Any]) -> Iterable[str]:
    if advice["dram_bytes"]:
        disk = size(advice["disk_bytes"]) if advice["disk_bytes"] else "none"
        yield f"For all nodes together, DRAM: {size(advice['dram_bytes'])}, and NVMe: {disk}."
    if advice["written_bytes_per_day"] is None and advice["disk_bytes"]:
        yield "This traffic has no times. Add --requests-per-s for the drives' load and wear."
    if advice["written_bytes_per_day"] is not None:
        yield f"The drives read {size(advice['disk_read_bytes_per_s'])}/s on average."
        yield (
            f"They are written {size(advice['written_bytes_per_day'])} a day: {number(advice['drive_writes_per_day'])} "
            "drive writes per day at that size, and fewer on larger drives."
        )
    yield from advice["warnings"]


def _simulated_row(run: dict[str, Any]) -> list[str]:
    return [
        str(run["nodes"]),
        run["routing"],
        size(run["dram_bytes"]),
        size(run["disk_bytes"]),
        percent(run["hit_rate"]),
        percent(run["hit_rate_by_tier"]["hbm"]),
        seconds(run["ttft_s"]["p50"]),
        seconds(run["ttft_s"]["p95"]),
        "-" if run["prefill_load"] is None else f"{run['prefill_load']:.0%}",
    ]
