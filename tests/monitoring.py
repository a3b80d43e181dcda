"""What the shipped dashboard and alerts ask of Prometheus."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

MONITORING = Path(__file__).parents[1] / "serve_configs/monitoring"


def dashboard() -> dict[str, Any]:
    return json.loads((MONITORING / "grafana.json").read_text())


def alerts() -> list[dict[str, Any]]:
    groups = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def panel_queries(rate_interval: str = "1m") -> list[tuple[str, str]]:
    """Each query with its panel's title, for all applications, as Prometheus takes it."""
    return [
        (panel["title"], target["expr"].replace("$application", ".+").replace("$__rate_interval", rate_interval))
        for panel in dashboard()["panels"]
        for target in panel.get("targets", ())
    ]


def named_metrics() -> set[str]:
    expressions = [expression for _, expression in panel_queries()] + [rule["expr"] for rule in alerts()]
    variables = [variable["query"] for variable in dashboard()["templating"]["list"]]
    return set(re.findall(r"\bray_\w+", " ".join(expressions + variables)))
