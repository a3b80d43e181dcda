# The Nebius and WEKA agent replay at its published size. Pass --model, --trace, and your machine's budgets.
workload: agents
seed: 1
sessions: 512
concurrency: 32
back_to_back: 4
stall_s: 300
duration_s: 28800
windows: 8
arms: [hbm, vllm-dram, vllm-fs, nvme, pooled]
dram: 64GiB
disk: 4TB
