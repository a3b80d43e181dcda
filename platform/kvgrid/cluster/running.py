"""What an application runs when a new config for it is built, so that the update changes no more than it must."""

import re
from typing import NamedTuple

from kvgrid.cluster.ray_compat import DeploymentTarget
from kvgrid.cluster.versions import model_tag
from kvgrid.config.settings import ModelSettings

GATEWAY_NAME = "Gateway"
REPLICA_NAME_PREFIX = "Replica-"
"""The name of each model's deployment starts with it."""


class PlacedModel(NamedTuple):
    """A model's settings, with what `build` has chosen from the nodes that the cluster had then."""

    settings: ModelSettings
    on_gpu: bool


class Running:
    """The application's deployments, by name. There are none before the first deploy."""

    def __init__(self, targets: dict[str, DeploymentTarget]) -> None:
        self._targets = targets

    def __bool__(self) -> bool:
        return bool(self._targets)

    def gateway_arguments(self) -> tuple[object, ...]:
        """Empty if there is no gateway, or another release wrote them in a form that this one cannot read."""
        target = self._targets.get(GATEWAY_NAME)
        try:
            return target.arguments() if target else ()
        except Exception:
            return ()

    def unchanged_model(self, deployment: str, version: str) -> PlacedModel | None:
        """The model as its engines run it. None if they must be started or replaced to have this version."""
        target = self._targets.get(deployment)
        if target is None or target.version != version:
            return None
        settings, _generation, position, on_gpu = target.arguments()
        return PlacedModel(settings.models[position], on_gpu)

    def deployment_names(self, models: list[ModelSettings]) -> list[str]:
        """A model keeps its deployment, also when one whose name ends alike is added or removed."""
        kept = [self._deployment_of(model) for model in models]
        taken = set(kept)
        names = []
        for position, (model, name) in enumerate(zip(models, kept, strict=True)):
            if name is None:
                name = _usual_name(model)
                while name in taken:
                    name += f"-{position}"
                taken.add(name)
            names.append(name)
        return names

    def _deployment_of(self, model: ModelSettings) -> str | None:
        tag = model_tag(model)
        return next((name for name, target in self._targets.items() if target.version.startswith(tag)), None)


def _usual_name(model: ModelSettings) -> str:
    """The last part of the model's name or path, with a hyphen in place of any unusual characters."""
    last_part = model.names[0].rstrip("/").rpartition("/")[2]
    return REPLICA_NAME_PREFIX + re.sub(r"[^A-Za-z0-9_.]+", "-", last_part)
