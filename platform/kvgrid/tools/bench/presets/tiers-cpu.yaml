# Red Hat's replay of agents whose working set outgrows DRAM, shrunk for two CPU cores. Pass the sessions with --trace.
workload: agents
seed: 1
scale: 1/128
context_tokens: 1024
sessions: 24
concurrency: 2
back_to_back: 0
requests: 240
windows: 4
arms: [hbm, dram, nvme]
hbm_tokens: 4096
dram: 384MiB
disk: 4GiB
chunk_tokens: 16
