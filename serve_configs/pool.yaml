# GPU nodes and storage-only nodes that pool their DRAM and drives over RDMA. Every key is in docs/configuration.md.
# Install kvgrid with its `rdma` extra on every node, run `ray get-auth-token --generate` on one, and copy its
# ~/.ray/auth_token to the others. Then, on each:
#   export RAY_worker_niceness=0; ulimit -l unlimited
#   kvgrid doctor serve_configs/pool.yaml      (on a storage node, add its own --dram and --disk)
#   ray start --head                                                           on the first GPU node
#   ray start --address HEAD:6379                                              on the other GPU nodes
#   ray start --address HEAD:6379 --labels kvgrid/dram=64GiB,kvgrid/disk=30TB  on the storage nodes
# and on the head:
#   serve deploy serve_configs/pool.yaml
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
      redis_url: redis://redis.internal:6379  # one that every node can reach
      gateways: 2
      models:
        - model: Qwen/Qwen3-8B
          device: cuda  # keeps replicas off the storage nodes, which get a shard all the same
          replicas: 4
          engine_args:
            max_model_len: 32768
      cache:
        dirs: [/nvme0/kvgrid, /nvme1/kvgrid]  # one directory per drive, the same on every node
        dram: 128GiB  # of each node that has no kvgrid/dram label
        disk: 4TB  # of each node that has no kvgrid/disk label
        # shared: /mnt/cephfs/kvgrid  # or s3://BUCKET/PREFIX: it outlives the cluster, and other clusters can use it too
        # shared_size: 200TB
        # NIXL's ports have no authentication, so use it only on a network that you trust.
        transport: nixl  # auto would fall back to the default, tcp, on a link where NIXL does not work
        copies: 2  # a node can then be lost without losing hits, for twice the disk
