# The agent replay for an 8B model with 128 KiB of KV a token, on one GPU of 80 GB. Pass --model and --trace.
workload: agents
seed: 1
scale: 1/2
context_tokens: 65536  # 131,072 before scaling
sessions: 64
concurrency: 3
back_to_back: 0
duration_s: 1800
windows: 5
arms: [hbm, vllm-dram, vllm-fs, nvme]
hbm_tokens: 393216  # three requests of the greatest length, twice over
dram: 64GiB
disk: 1TB
