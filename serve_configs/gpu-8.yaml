# One node with 8 GPUs: two replicas, each spread over 4 by tensor parallelism. Every key is in docs/configuration.md.
#   kvgrid doctor serve_configs/gpu-8.yaml
#   serve deploy serve_configs/gpu-8.yaml      or      kvgrid up serve_configs/gpu-8.yaml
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
      gateways: 2
      models:
        - model: Qwen/Qwen3-32B
          device: cuda
          replicas: 2  # times tensor_parallel_size is the number of GPUs
          engine_args:
            tensor_parallel_size: 4  # pipeline and data parallelism would bypass the cache
            max_model_len: 32768
            gpu_memory_utilization: 0.9
      cache:
        dirs: [/nvme0/kvgrid, /nvme1/kvgrid, /nvme2/kvgrid, /nvme3/kvgrid]  # one directory per drive
        dram: 512GiB  # both replicas share it; must fit in /dev/shm beside Ray's object store
        disk: 12TB  # of the four together
