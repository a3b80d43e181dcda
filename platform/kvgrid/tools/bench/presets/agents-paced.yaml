# The agent replay at full length, on a simulated H200 with an 8B model. It needs no GPU. Pass the sessions with --trace.
workload: agents
seed: 1
pace: h200:llama-8b
drive_rate: 25GB  # four PCIe 4 drives
context_tokens: 131072
sessions: 32  # with prompts of 78,000 tokens on average, they hold over four times the HBM
concurrency: 5  # so many requests of that length fit in the HBM together
back_to_back: 0
join_midway: true  # or a short run would see only the short early turns
warm_turns: 1
duration_s: 300
windows: 3
arms: [hbm, vllm-fs, nvme]
hbm_tokens: 450000  # what a GPU of 80 GB has left. An H200's own 900,000 would need twice the sessions and warm-up.
dram: 128GiB  # one GPU's share of a node with eight GPUs and 1 TiB
disk: 4TB
