# Several nodes that pool their DRAM and drives. Every key is in docs/configuration.md.
# Nodes with no GPU get a shard too. Give one its own budget with: ray start --labels kvgrid/disk=30TB ...
http_options:
  host: 127.0.0.1  # Serve's own default is every interface; set api_key and admin_key before you widen this
  port: 8000
applications:
  - name: kvgrid
    import_path: kvgrid.app:build
    args:
      redis_url: redis://redis.internal:6379  # one that every node can reach
      gateways: 2
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          replicas: 2
      cache:
        dirs: [~/.cache/kvgrid]  # one directory per NVMe drive
        dram: 8GiB
        disk: 100GiB
        transport: auto
        copies: 1
