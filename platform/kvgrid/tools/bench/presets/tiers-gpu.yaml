# Red Hat's replay of agents whose working set outgrows DRAM. Pass --model, --trace, and your machine's budgets.
workload: agents
seed: 1
context_tokens: 131072
sessions: 64
concurrency: 16
back_to_back: 0
requests: 1600
arms: [hbm, dram, nvme]
dram: 256GiB
disk: 4TB
