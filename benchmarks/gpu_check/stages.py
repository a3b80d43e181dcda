"""The list of stages. As a program, it runs one of them for the runner."""

import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.gpu_check import agents, features, logprobs, overhead, restore
from benchmarks.gpu_check.feature_models import FEATURES
from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.results import Outcome
from kvgrid_cache.types.errors import SetupError


class Stage(NamedTuple):
    """A function of the options and a scratch folder, and what its figures are worth without a GPU."""

    run: Callable[[Options, Path], Outcome]
    rehearsal_label: str


STAGES = {
    "logprobs": Stage(logprobs.run, "Rehearsal on the CPU"),
    "restore": Stage(restore.run, "Simulated"),
    "overhead": Stage(overhead.run, "Simulated"),
    **{agents.stage_name(arm): Stage(partial(agents.run, arm), "Simulated") for arm in agents.ARMS},
    **{name: Stage(partial(features.run, name), "Rehearsal on the CPU") for name in FEATURES},
}
GROUPS = {"agents": [agents.stage_name(arm) for arm in agents.ARMS], "features": list(FEATURES)}
"""Names that stand for several stages."""
CHOICES = f"{', '.join(STAGES)}, or agents for all arms, or features for all from {GROUPS['features'][0]} on"


def choose_stages(names: Sequence[str]) -> list[str]:
    """No name means every stage. Commas separate names as spaces do."""
    chosen: list[str] = []
    for name in " ".join(names).replace(",", " ").split() or STAGES:
        if name in GROUPS:
            chosen += GROUPS[name]
        elif name in STAGES:
            chosen.append(name)
        else:
            raise SetupError(f"There is no stage {name!r}. The stages are {CHOICES}.")
    return list(dict.fromkeys(chosen))


def main(name: str, scratch: str, options: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the traceback then shows where a stage hung
    try:
        outcome = STAGES[name].run(msgspec.json.decode(options, type=Options), Path(scratch))
    except SetupError as error:
        sys.exit(str(error).partition("\n")[0])  # further lines name logs in the scratch folder, which is about to go
    for label, value in outcome.figures.items():
        print(f"{label}: {value:.5g}")
    Path(scratch, "outcome.json").write_bytes(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
