"""Runs every check and figure that needs a GPU, and adds them to one report. With no GPU, it rehearses them."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.runner import Runner
from benchmarks.gpu_check.stages import CHOICES, choose_stages
from kvgrid.cluster.gpus import visible_gpus
from kvgrid.config.engine_flags import check_flags
from kvgrid_cache.types.errors import SetupError


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_check", description=__doc__, epilog="Flags after -- go to every vLLM engine."
    )
    parser.add_argument("stages", nargs="*", help=f"{CHOICES} [default: all]")
    parser.add_argument("--out", type=Path, default="bench-gpu-check", help="the report's folder [%(default)s]")
    parser.add_argument("--dir", type=Path, default="/var/tmp", help="a folder on the drive to measure [%(default)s]")
    parser.add_argument("--trace", type=Path, help="agent sessions to replay [default: generated ones]")
    parser.add_argument("--timeout-s", type=float, default=510, help="a stage fails after so long [%(default)s]")
    parser.add_argument("--require-gpu", action="store_true", help="fail at once with no GPU, and do not rehearse")
    split = [*arguments, "--"].index("--")
    parsed = parser.parse_intermixed_args(arguments[:split])
    try:
        parsed.engine_flags = check_flags(arguments[split + 1 :])
    except ValueError as error:
        parser.error(str(error))
    if not parsed.timeout_s > 0:
        parser.error("--timeout-s must be more than 0")
    return parsed


def check(arguments: argparse.Namespace) -> bool:
    names = choose_stages(arguments.stages)
    on_gpu = bool(visible_gpus())
    if arguments.require_gpu and not on_gpu:
        raise SetupError("There is no GPU: `nvidia-smi -L` lists none, or CUDA_VISIBLE_DEVICES hides them.")
    if arguments.trace and not any(name.startswith("agents") for name in names):
        raise SetupError("Only the agents stages read --trace, and none of them is chosen.")
    if arguments.trace and not arguments.trace.exists():
        raise SetupError(f"The trace {arguments.trace} does not exist.")
    trace = arguments.trace and str(arguments.trace.absolute())
    options = Options(on_gpu, str(arguments.dir.absolute()), trace, arguments.engine_flags)
    runner = Runner(options, arguments.out.absolute(), arguments.timeout_s)
    if not on_gpu:
        print("There is no GPU, so this is a rehearsal on the paced and tiny models. Its timings are simulated.")
    return runner.run(names)


def main() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        sys.exit(0 if check(parse_arguments(sys.argv[1:])) else 1)
    except SetupError as error:
        sys.exit(f"gpu-check: {error}")
    except KeyboardInterrupt:
        sys.exit("gpu-check: interrupted")


if __name__ == "__main__":
    main()
