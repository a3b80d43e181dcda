"""Points the shipped Prometheus config at a local cluster."""

from pathlib import Path

import yaml

from kvgrid.tools.examples import configs_directory


def prometheus_command(run_directory: Path) -> list[str]:
    """Writes a config into `run_directory`, and returns the command that runs Prometheus with its data there."""
    shipped = configs_directory() / "monitoring"
    config = yaml.safe_load((shipped / "prometheus.yml").read_text())
    config["rule_files"] = [str(shipped / name) for name in config["rule_files"]]
    (ray_job,) = config["scrape_configs"]
    ray_job["file_sd_configs"][0]["files"] = [str(run_directory / "ray/prom_metrics_service_discovery.json")]
    ray_job["authorization"]["credentials_file"] = str(run_directory / "token")
    written = run_directory / "prometheus.yml"
    written.write_text(yaml.safe_dump(config))
    storage = f"--storage.tsdb.path={run_directory / 'prometheus'}"
    return ["prometheus", f"--config.file={written}", storage, "--web.listen-address=127.0.0.1:9090"]
