"""The options of `kvgrid bench`. `Study` checks their values."""

import signal
import time
from pathlib import Path
from typing import Annotated

import typer

from kvgrid.tools.options import given_options, option
from kvgrid_cache.types.errors import SetupError


def bench(
    context: typer.Context,
    workload: Annotated[str | None, typer.Argument(help="agents, trace, documents, chat or unique.")] = None,
    preset: Annotated[str | None, option("A built-in study, or a YAML file of these options.")] = None,
    out: Annotated[Path | None, option("A new folder for the results. [default: bench-TIME]")] = None,
    report: Annotated[Path | None, option("Send nothing; make the reports again from this folder.")] = None,
    trace: Annotated[str | None, option("A file or folder to replay. [default: synthetic traffic]")] = None,
    trace_block_tokens: Annotated[int | None, option("[default: Mooncake's 512, or Bailian's 16]")] = None,
    trace_time_unit: Annotated[str | None, option("s, ms, us or ns. [default: that of the trace's format]")] = None,
    seed: Annotated[int | None, option("[default: 0]")] = None,
    scale: Annotated[str | None, option("Multiplies all lengths, as in 1/64. [default: 1]")] = None,
    context_tokens: Annotated[int | None, option("The longest request. [default: the model's]")] = None,
    sessions: Annotated[int | None, option("Active sessions or chats, or documents. [default: 32]")] = None,
    back_to_back: Annotated[int | None, option("Slots that keep to one agent. [default: one in 8]")] = None,
    warm_turns: Annotated[int | None, option("Turns of each agent to send before measuring. [default: 0]")] = None,
    join_midway: Annotated[bool | None, option("Start each of the first agents at a random turn.")] = None,
    questions: Annotated[int | None, option("Per document. [default: 8]")] = None,
    prompt_tokens: Annotated[int | None, option("[default: documents 100000, unique 1024]")] = None,
    output_tokens: Annotated[int | None, option("Of documents and unique. [default: 128]")] = None,
    concurrency: Annotated[str | None, option("Requests in flight; 8,16 runs both. [default: 8]")] = None,
    speed: Annotated[str | None, option("Of a trace's clock; 1,2 runs both. [default: 1]")] = None,
    sweep: Annotated[bool | None, option("Then double the load until throughput stops rising.")] = None,
    duration_s: Annotated[float | None, option("Per run. [default: 120, or to the workload's end]")] = None,
    requests: Annotated[int | None, option("Per run.")] = None,
    stall_s: Annotated[float | None, option("A request fails after so long with no token. [default: 300]")] = None,
    windows: Annotated[int | None, option("Equal time windows in the report. [default: 8]")] = None,
    url: Annotated[str | None, option("A running server. [default: http://127.0.0.1:8000]")] = None,
    api_key: Annotated[str | None, option("For that server.", envvar="KVGRID_API_KEY")] = None,
    model: Annotated[str | None, option("[default: the server's first; for arms, SmolLM2-135M]")] = None,
    api: Annotated[str | None, option("completions sends token ids, and chat text. [default: completions]")] = None,
    ignore_eos: Annotated[bool | None, option("Turn it off if the server refuses that field.")] = None,
    gpus: Annotated[int | None, option("The server's GPUs, for figures per GPU-hour.")] = None,
    arms: Annotated[
        str | None,
        option(
            "Set-ups to start in turn, with commas: hbm, vllm-dram, vllm-fs, dram, nvme, shared, pooled, "
            "round-robin, least-loaded, prefix-affinity."
        ),
    ] = None,
    pace: Annotated[str | None, option("Run the arms on a simulated GPU and model, as in h200:llama-8b.")] = None,
    drive_rate: Annotated[str | None, option("With --pace: disk reads a second. [default: 7GB]")] = None,
    replicas: Annotated[int | None, option("Of each arm. [default: 1]")] = None,
    nodes: Annotated[int | None, option("Of the pooled and router arms. [default: 2]")] = None,
    hbm_tokens: Annotated[int | None, option("Each engine's own cache. [default: vLLM's]")] = None,
    dram: Annotated[str | None, option("Of each arm, all nodes together. [default: 2GiB; paced, 128GiB]")] = None,
    disk: Annotated[str | None, option("Likewise. [default: 20GiB; paced, 2TB]")] = None,
    cache_dirs: Annotated[
        list[str] | None, option("Repeat it per drive. [default: ~/.cache/kvgrid-bench]", "--cache-dir")
    ] = None,
    shared_dir: Annotated[str | None, option("Of the shared arm: a folder or s3://. [default: --cache-dir]")] = None,
    chunk_tokens: Annotated[int | None, option("Of each arm. [default: 256]")] = None,
) -> None:
    """Send a workload to a server, or to several set-ups in turn, and report on it."""
    # These imports are slow, and the other commands should not wait for them.
    from rich.console import Console

    from kvgrid.tools.bench.report import write_reports
    from kvgrid.tools.bench.runner import Runner
    from kvgrid.tools.bench.study import Study, load_study

    console = Console(highlight=False, markup=False, soft_wrap=True)
    if report is not None:
        write_reports(report, console)
        return
    options = given_options(context, Study.model_fields)
    if context.obj:  # the flags after `--`
        options["engine_args"] = context.obj
    study = load_study(preset, options)
    out = out or Path(time.strftime("bench-%Y%m%d-%H%M%S"))
    _stop_as_on_ctrl_c()
    runner = Runner(study, out, console)
    try:
        failures = runner.run()
    finally:
        summary = write_reports(out, console)
    failures += [f"No request to {run['arm']} succeeded." for run in summary["runs"] if not run["succeeded"]]
    if failures:
        raise SetupError(failures[0])


def _stop_as_on_ctrl_c() -> None:
    """Makes SIGINT, SIGTERM and SIGHUP raise KeyboardInterrupt, so that arms are stopped and reports are written."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a background job
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, lambda *_: signal.raise_signal(signal.SIGINT))
