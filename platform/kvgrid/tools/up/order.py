"""What `kvgrid up` and its deploying process, `deploy.py`, tell each other.

The order goes in a file. Progress comes back on the process's standard output, and a failure in another file.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from kvgrid_cache.types.json import JsonObject

APP_NAME = "kvgrid"
PROGRESS_MARK = "progress: "
"""Starts each line in which the deploying process says how many replicas run."""
ACCEPTED_MARK = "The config has passed its checks."
"""The deploying process prints it before it tells Serve anything of the order."""


@dataclass(frozen=True, kw_only=True, repr=False)
class DeployOrder:
    """What to deploy, and on which local cluster. It holds the API keys, so its writer deletes the file after use."""

    address: str
    """Of the Ray cluster."""
    arguments: JsonObject
    """For `kvgrid.app:build`, which checks them."""
    host: str
    port: int
    home: str
    """The user's home directory, for the workers. Ray's own processes have the run's directory as theirs."""
    variable_names: list[str]
    """The environment variables that the config file has set."""
    changed_variables: dict[str, str] = field(default_factory=dict)
    """In a reload, the variables that differ from those which the nodes were started with."""
    failure_file: str
    """Where to write why the deployment failed."""

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))
