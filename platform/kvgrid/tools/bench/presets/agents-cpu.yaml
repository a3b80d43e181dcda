# The Nebius and WEKA agent replay, shrunk for two CPU cores. Pass the sessions with --trace.
workload: agents
seed: 1
scale: 1/64
context_tokens: 2048  # 131,072 before scaling
sessions: 112
concurrency: 4
back_to_back: 1
duration_s: 900
windows: 5
arms: [hbm, nvme]
hbm_tokens: 16384  # four requests of the greatest length, twice over
dram: 1GiB
disk: 16GiB
chunk_tokens: 16  # the nearest to 256 at this scale
