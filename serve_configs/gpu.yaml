# One model on one GPU of a one-node Ray cluster. Every key is in docs/configuration.md.
#   serve deploy serve_configs/gpu.yaml      or      kvgrid up serve_configs/gpu.yaml
# It has not been run: it is only checked against the schemas of Ray Serve and kvgrid.
http_options:
  host: 127.0.0.1  # Serve's own default is every interface; set api_key and admin_key before you widen this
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
        - model: HuggingFaceTB/SmolLM2-135M-Instruct  # small enough for any GPU; put yours here
          device: cuda
          replicas: 1
          engine_args:
            gpu_memory_utilization: 0.85
      cache:
        dirs: [~/.cache/kvgrid]  # one directory per NVMe drive
        dram: 8GiB  # must fit in /dev/shm
        disk: 100GiB
