# SmolLM2 on the CPU of a one-node Ray cluster. Every key is in docs/configuration.md.
#   serve deploy serve_configs/cpu.yaml      or      kvgrid up serve_configs/cpu.yaml
# It has been run, on a 2-core machine.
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
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          device: cpu
          replicas: 1
      cache:
        dirs: [~/.cache/kvgrid]
        dram: 2GiB
        disk: 20GiB
