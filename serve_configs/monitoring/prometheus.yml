# Scrapes a Ray cluster, and with it kvgrid and vLLM. Run it on the head node, as the user who runs Ray:
#   cp ~/.ray/auth_token ray-token
#   prometheus --config.file=prometheus.yml --web.listen-address=127.0.0.1:9090
# `kvgrid up` prints a command of its own, for a copy of this file with its paths.
global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: ray
    authorization:
      credentials_file: ray-token
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
