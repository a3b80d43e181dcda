"""Points the shipped Prometheus config at a local cluster."""

from pathlib import Path

import yaml

from kvgrid.tools.examples import configs_directory


def prometheus_command(run_directory: Path) -> list[str]:
    """Writes the config into `run_directory`, where Prometheus also keeps its data."""
    shipped, written = configs_directory() / "monitoring", run_directory / "prometheus.yml"
    config = yaml.safe_load((shipped / "prometheus.yml").read_text())
    config["rule_files"] = [str(shipped / name) for name in config["rule_files"]]
    (ray,) = config["scrape_configs"]
    ray["file_sd_configs"][0]["files"] = [str(run_directory / "ray/prom_metrics_service_discovery.json")]
    ray["authorization"]["credentials_file"] = str(run_directory / "token")
    written.write_text(yaml.safe_dump(config))
    storage = f"--storage.tsdb.path={run_directory / 'prometheus'}"
    return ["prometheus", f"--config.file={written}", storage, "--web.listen-address=127.0.0.1:9090"]
