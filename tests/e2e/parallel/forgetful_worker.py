"""The worker of these tests' engines. While a file says so, the connector of the last worker leaves its loads out."""

import os
from pathlib import Path

from kvgrid.engine.connector.worker import ArenaWorker
from kvgrid.engine.portable_cpu.worker import PortableWorker


class ForgetfulWorker(PortableWorker):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        if self.rank == self.parallel_config.world_size - 1:
            ArenaWorker._plan = _forgetting(ArenaWorker._plan)


def _forgetting(plan):
    def forget(worker, pointers, slices, load):
        if load and Path(os.environ["KVT_FAULTS"], "forget").exists():
            return []
        return plan(worker, pointers, slices, load)

    return forget
