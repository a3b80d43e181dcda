# kvgrid on Kubernetes: a head, two GPU workers that pool their caches, and Redis. It needs KubeRay 1.6 or later.
#   1. Build the Dockerfile beside this file, push the image, and put its name at `&image` below.
#   2. On each GPU machine, mount a drive at /nvme0 and make /nvme0/kvgrid, owned by user 1000.
#   3. kubectl create secret generic kvgrid-keys \
#        --from-literal=api-key="$(openssl rand -hex 32)" --from-literal=admin-key="$(openssl rand -hex 32)"
#   4. kubectl apply -f serve_configs/kuberay/rayservice.yaml
#   5. kubectl port-forward service/kvgrid-serve-svc 8000
# It has not been run: only serveConfigV2 is checked, against the schemas of Ray Serve and kvgrid.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: kvgrid
spec:
  # After a switch to a new cluster, the old one ends its streams for this long, and keeps its GPUs. The default is 60.
  rayClusterDeletionDelaySeconds: 1800
  # A change here restarts only what it affects, and keeps the cache. A change to rayClusterConfig starts a second
  # cluster beside the first, on other machines, and so with the chunks that their drives hold.
  serveConfigV2: |
    http_options:
      host: 0.0.0.0  # the keys come from the Secret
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
          redis_url: redis://kvgrid-redis:6379
          gateways: 2  # they go to the pods in turn
          models:
            - model: Qwen/Qwen3-8B
              device: cuda
              replicas: 2
              engine_args:
                max_model_len: 32768
          cache:
            node_selector: {kvgrid/shard: "true"}  # the head has no cache volume
            dirs: [/cache]
            dram: 32GiB
            disk: 1TB
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes the token, and gives it to every pod
    # To serve on through the loss of the head, name a second Redis, which must persist its data:
    # see docs/reliability.md#the-loss-of-rays-head
    # gcsFaultToleranceOptions: {redisAddress: "HOST:6379"}
    headGroupSpec:
      rayStartParams:
        num-gpus: "0"
        object-store-memory: "2147483648"
      template:
        metadata:
          labels: {kvgrid/redis-client: "true"}
        spec:
          affinity:
            podAntiAffinity:  # or the loss of one machine could take the gateways of two pods
              preferredDuringSchedulingIgnoredDuringExecution:
                - weight: 100
                  podAffinityTerm: &worker
                    topologyKey: kubernetes.io/hostname
                    labelSelector:
                      matchLabels: {kvgrid/drive: nvme0}
          containers:
            - name: ray-head
              image: &image kvgrid:0.2.0
              env: &env  # on every pod, since a gateway can run on any
                - name: RAY_worker_niceness  # or the engines run at nice 15
                  value: "0"
                - name: KVGRID_API_KEY
                  valueFrom:
                    secretKeyRef: {name: kvgrid-keys, key: api-key}
                - name: KVGRID_ADMIN_KEY
                  valueFrom:
                    secretKeyRef: {name: kvgrid-keys, key: admin-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: kvgrid-keys, key: hf-token, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 4Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {kvgrid/shard: "true", kvgrid/storage: "false"}  # a pod with no replica may drain and go
        rayStartParams:
          object-store-memory: "4294967296"  # Ray's default grows with the memory limit, and would crowd /dev/shm
        template:
          metadata:
            labels: {kvgrid/redis-client: "true", kvgrid/drive: nvme0}
          spec:
            affinity:
              podAntiAffinity:  # only one shard can use a directory at a time
                requiredDuringSchedulingIgnoredDuringExecution:
                  - *worker
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:  # /dev/shm counts against the memory
                  requests: {cpu: "8", memory: 72Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "8", memory: 72Gi, nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
                  - {name: cache, mountPath: /cache}
            volumes:
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 40Gi}  # cache.dram, the object store, and some for vLLM
              - name: cache
                hostPath: {path: /nvme0/kvgrid, type: Directory}  # outlives the pod, so its successor has the chunks
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvgrid-redis
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would each hold part of the index
  selector:
    matchLabels: {app: kvgrid-redis}
  template:
    metadata:
      labels: {app: kvgrid-redis}
    spec:
      containers:
        - name: redis
          image: redis:7.2
          args: [--save, "", --appendonly, "no"]  # the shards publish the index again after a restart
          ports:
            - containerPort: 6379
          readinessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvgrid-redis
spec:
  selector: {app: kvgrid-redis}
  ports:
    - port: 6379
---
# This guards Redis. To use a password too, give every pod KVGRID_REDIS_URL from a Secret, and remove redis_url.
# It has no effect unless the cluster's network plugin enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvgrid-redis
spec:
  podSelector:
    matchLabels: {app: kvgrid-redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {kvgrid/redis-client: "true"}
      ports:
        - port: 6379
