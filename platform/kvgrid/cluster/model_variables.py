"""Lends a model's own `env_vars` to a process that reads the files of several models."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from kvgrid.cluster.ray_compat import export_env_vars
from kvgrid.config.settings import ModelSettings


@contextmanager
def model_variables(model: ModelSettings) -> Iterator[None]:
    """Sets them, such as HF_TOKEN, until the block ends. Use it for one model at a time.

    Import vLLM before the block, or what it reads at import would hold for all models.
    """
    before = {name: os.environ.get(name) for name in model.env_vars}
    if before:  # with none, Ray need not be imported
        export_env_vars(model.env_vars)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
