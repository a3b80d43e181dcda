# Two models, LoRA adapters and three tenants on one node with 3 GPUs. Every key is in docs/configuration.md.
# Ray's dashboard shows this file, so the keys come from the environment. Set them before `ray start` or `kvgrid up`:
#   export KVGRID_ADMIN_KEY=... SUPPORT_KEYS=... RESEARCH_KEYS=... EVALS_KEYS=...
#   serve deploy serve_configs/models.yaml      or      kvgrid up serve_configs/models.yaml
# It has not been run: it is only checked against the schemas of Ray Serve and kvgrid.
http_options:
  host: 127.0.0.1  # Serve's own default is every interface
  port: 8000
controller_options:  # HAProxy in place of Serve's Python proxy: see docs/deploying.md#haproxy
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_HAPROXY_MAXCONN: "0"  # as many as the limit on open files allows
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "14400"
      RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: "60"  # or a stalled upload holds its connection for an hour
      RAY_SERVE_HAPROXY_RETRIES: "128"  # one for each gateway, or an update fails kept-alive clients
      RAY_SERVE_HAPROXY_OBSERVE_ERROR_LIMIT: "1"
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n no option splice-request"  # or cancelled requests run on
applications:
  - name: kvgrid
    import_path: kvgrid.app:build
    args:
      models:
        - model: Qwen/Qwen3-8B
          device: cuda
          replicas: 2
          engine_args:
            served_model_name: [chat]
            max_model_len: 32768
            enable_lora: true
            max_loras: 2
            max_lora_rank: 32
            lora_modules:  # a request chooses one by giving its name as `model`
              - {name: chat-sql, path: /adapters/sql}
              - {name: chat-support, path: /adapters/support}
        - model: HuggingFaceTB/SmolLM2-1.7B-Instruct
          device: cuda
          replicas: 1
          engine_args:
            served_model_name: [small]
      cache:
        dirs: [/nvme0/kvgrid]
        dram: 96GiB
        disk: 2TB
      tenants:
        support: {api_keys_env: SUPPORT_KEYS, dram: 32GiB, disk: 500GB}
        research: {api_keys_env: RESEARCH_KEYS, dram: 64GiB, disk: 1500GB}
        evals: {api_keys_env: EVALS_KEYS, shares_with: research}
      limits:
        body: 16MiB
        queued_requests: 512
