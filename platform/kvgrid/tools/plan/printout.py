"""Prints a plan as text and tables."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvgrid.tools.plan.document import Advice, DriveSpeed, GuessSection, ModelSection, Plan, SimulatedRun
from kvgrid.units import number, percent, seconds, size
from kvgrid_cache.types.chunk import Tier


def print_plan(plan: Plan, console: Console) -> None:
    _print_traffic(plan, console)
    _print_curve(plan, console)
    if "model" not in plan:
        console.print("Add --model for sizes in bytes, and for advice.")
        return
    _print_model(plan["model"], console)
    _print_speeds(plan, console)
    _print_advice(plan["advice"], console)
    if runs := plan.get("simulated"):
        _print_simulations(runs, console)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    columns = [Column(heading, justify="right") for heading in headings]
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=0)
    for row in rows:
        table.add_row(*row)
    return table


def _print_traffic(plan: Plan, console: Console) -> None:
    rate = f", {number(plan['requests_per_s'])} a second" if plan["requests_per_s"] else ""
    console.print(f"{plan['requests']:,} requests{rate}, with {plan['prompt_tokens']:,} prompt tokens.")
    mean_prompt = plan["prompt_tokens"] / plan["requests"]
    mean_output = plan["output_tokens"] / plan["requests"]
    console.print(
        f"The average request has {number(mean_prompt)} tokens in and {number(mean_output)} out. "
        f"The longest prompt has {plan['longest_prompt_tokens']:,}."
    )
    in_bytes = f" ({size(plan['working_set_bytes'])})" if "model" in plan else ""
    console.print(f"The working set is {plan['working_set_tokens']:,} tokens{in_bytes}.")


def _print_curve(plan: Plan, console: Console) -> None:
    console.print(
        f"A cache without limit hits {plan['ideal_hit_rate']:.2%}. LRU over {plan['block_tokens']}-token blocks hits:"
    )
    has_sizes = "model" in plan
    headings = ["Tokens", "Size", "Hit rate"] if has_sizes else ["Tokens", "Hit rate"]
    rows = []
    for point in plan["curve"]:
        row = [f"{point['capacity_tokens']:,}"]
        if has_sizes:
            row.append(size(point["capacity_bytes"]))
        row.append(f"{point['hit_rate']:.2%}")
        rows.append(row)
    console.print(_table(headings, rows))


def _print_model(model: ModelSection, console: Console) -> None:
    token_size = size(model["bytes_per_token"])
    console.print(f"The model ({model['attention']}, {model['kv_dtype']}) takes {token_size} of KV a token.")
    if model["window_tokens"]:
        window_size = size(model["window_bytes_per_token"])
        console.print(f"Of that, {window_size} is kept only for a prompt's last {model['window_tokens']:,} tokens.")
    if model["state_bytes"]:
        console.print(f"Its recurrent layers add {size(model['state_bytes'])} at each point where a hit can end.")
    for note in model["notes"]:
        console.print(note)
    if guess := model["guess"]:
        _print_guess(guess, console)
    else:
        console.print("That is the size of vLLM's own layout on an H100.")


def _print_guess(guess: GuessSection, console: Console) -> None:
    console.print(f"That size is a guess from the model's config. {guess['reason']}")
    if guess["unknown_keys"]:
        keys = ", ".join(guess["unknown_keys"])
        console.print(f"The guess ignores these keys, which may change the size: {keys}.")


def _print_speeds(plan: Plan, console: Console) -> None:
    if "prefill" in plan:
        rows = [[f"{point['tokens']:,}", seconds(point["seconds"])] for point in plan["prefill"]]
        console.print(_table(["Prompt tokens", "First token"], rows))
    if "drive" in plan:
        _print_drive(plan["drive"], console)
    if "crossover_tokens" in plan:
        tokens = plan["crossover_tokens"]
        lengths = f"from {tokens:,} tokens on" if tokens else "at no length"
        console.print(f"Restoring from it beats recomputing {lengths}.")


def _print_drive(drive: DriveSpeed, console: Console) -> None:
    console.print(
        f"While writing {size(drive['write_bytes_per_s'])}/s, the drive reads "
        f"{size(drive['read_bytes_per_s'])}/s. A chunk of {size(drive['chunk_bytes'])} takes "
        f"{seconds(drive['p50_read_s'])} at p50 and {seconds(drive['p99_read_s'])} at p99."
    )
    if not drive["direct_io"]:
        console.print("Its file system has no O_DIRECT, so these figures may be the page cache's.")


def _print_advice(advice: Advice, console: Console) -> None:
    console.print(f"\n{advice['verdict']}", style="bold")
    if advice["dram_bytes"]:
        disk = size(advice["disk_bytes"]) if advice["disk_bytes"] else "none"
        console.print(f"  For all nodes together, DRAM: {size(advice['dram_bytes'])}, and NVMe: {disk}.")
    read_per_s = advice["disk_read_bytes_per_s"]
    written_per_day = advice["written_bytes_per_day"]
    drive_writes = advice["drive_writes_per_day"]
    if read_per_s is not None and written_per_day is not None and drive_writes is not None:
        console.print(f"  The drives read {size(read_per_s)}/s on average.")
        console.print(
            f"  They are written {size(written_per_day)} a day: {number(drive_writes)} "
            "drive writes per day at that size, and fewer on larger drives."
        )
    elif advice["disk_bytes"]:
        console.print("  This traffic has no times. Add --requests-per-s for the drives' load and wear.")
    for warning in advice["warnings"]:
        console.print(f"  {warning}")


def _print_simulations(runs: Sequence[SimulatedRun], console: Console) -> None:
    first = runs[0]  # all runs have the same speeds
    console.print(
        f"\nSimulated, with {first['replicas_per_node']} replica(s) a node, prefill from "
        f"{number(first['prefill_tokens_per_s'])} tokens/s, drives at {size(first['disk_bytes_per_s'])}/s and "
        f"links at {size(first['network_bytes_per_s'])}/s. Above 100% load, queues grow without end."
    )
    if first["shared_bytes"]:
        console.print(
            f"The shared tier holds {size(first['shared_bytes'])}, and gives each node "
            f"{size(first['shared_bytes_per_s'])}/s."
        )
    headings = ["Nodes", "Routing", "DRAM", "Disk", "Hits", "in HBM", "Split", "TTFT p50", "p95", "Load"]
    console.print(_table(headings, map(_simulation_row, runs)))


def _simulation_row(run: SimulatedRun) -> list[str]:
    return [
        str(run["nodes"]),
        run["routing"],
        size(run["dram_bytes"]),
        size(run["disk_bytes"]),
        percent(run["hit_rate"]),
        percent(run["hit_rate_by_tier"][Tier.HBM]),
        percent(run["split_rate"]),
        seconds(run["ttft_s"]["p50"]),
        seconds(run["ttft_s"]["p95"]),
        "-" if run["prefill_load"] is None else f"{run['prefill_load']:.0%}",
    ]
