"""The options of `kvgrid plan`. `PlanOptions` checks their values."""

import json
from typing import Annotated

import typer

from kvgrid.tools.options import given_options, option


def plan(
    context: typer.Context,
    trace: Annotated[str | None, option("A file or a folder.")] = None,
    preset: Annotated[str | None, option("Plan for the requests that this study of kvgrid bench sends.")] = None,
    as_json: Annotated[bool, option("Print JSON.", "--json")] = False,
    capacity_tokens: Annotated[str | None, option("The curve's points, with commas. [default: round ones]")] = None,
    trace_block_tokens: Annotated[int | None, option("[default: Mooncake's 512, or Bailian's 16]")] = None,
    trace_time_unit: Annotated[str | None, option("s, ms, us or ns. [default: that of the trace's format]")] = None,
    chunk_tokens: Annotated[int | None, option("[default: for the curve the trace's block size, else 256]")] = None,
    sessions: Annotated[int | None, option("How many of a trace's sessions are active at once. [default: 512]")] = None,
    requests: Annotated[int | None, option("Stop after so many.")] = None,
    requests_per_s: Annotated[float | None, option("[default: the trace's]")] = None,
    model: Annotated[str | None, option("A config.json, its folder, or a Hugging Face name.")] = None,
    kv_dtype: Annotated[str | None, option("float32, float16, bfloat16 or fp8. [default: as on a GPU]")] = None,
    tensor_parallel: Annotated[int | None, option("[default: 1]")] = None,
    guess: Annotated[bool | None, option("Guess the KV size from the config; do not ask vLLM.", "--guess")] = None,
    hbm_tokens: Annotated[int | None, option("Each replica's own cache. [default: 0]")] = None,
    replicas: Annotated[int | None, option("Per node. [default: 1]")] = None,
    measure: Annotated[bool | None, option("Measure --cache-dir, --url or both.", "--measure")] = None,
    cache_dir: Annotated[str | None, option("A folder on the drive, with 2 GiB free.")] = None,
    url: Annotated[str | None, option("An idle server of the model.")] = None,
    api_key: Annotated[str | None, option("For that server.", envvar="KVGRID_API_KEY")] = None,
    disk_rate: Annotated[str | None, option("A node's reads per second, as in 6GB, if not measured.")] = None,
    prefill_tokens_per_s: Annotated[float | None, option("Of a replica on short prompts, if not measured.")] = None,
    nodes: Annotated[str | None, option("Simulate clusters of these sizes, from 1 to 256, with commas.")] = None,
    dram: Annotated[str | None, option("Of each simulated node. [default: as advised]")] = None,
    disk: Annotated[str | None, option("Likewise.")] = None,
    network_rate: Annotated[str | None, option("Into each simulated node, per second. [default: 10GB]")] = None,
    shared: Annotated[str | None, option("The size of a simulated shared tier. [default: none]")] = None,
    shared_rate: Annotated[str | None, option("From there into each node, per second. [default: 2GB]")] = None,
    routing: Annotated[str | None, option("Any of the config's routing values, with commas.")] = None,
) -> None:
    """Size the cache for a trace: the hit rate at each capacity, and what to buy.

    Flags after -- go to vLLM when it lays out the model's KV, as in: -- --pipeline-parallel-size 2
    """
    # These imports are slow, and the other commands should not wait for them.
    from rich.console import Console
    from rich.text import Text

    from kvgrid.tools.plan.options import PlanOptions
    from kvgrid.tools.plan.planner import Planner
    from kvgrid.tools.plan.printout import print_plan

    given = given_options(context, PlanOptions.model_fields)
    options = PlanOptions.parse(given | {"engine_args": context.obj or []})
    stderr = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    with stderr.status("Planning") as status:
        planner = Planner(options, announce=lambda step: status.update(Text(step)), tell=stderr.print)
        document = planner.plan()
    if as_json:
        typer.echo(json.dumps(document, indent=1))
    else:
        print_plan(document, Console(highlight=False, markup=False))
