# The Dell, AMD and Micron long-document study at its published size. Pass --model, and your machine's budgets.
workload: documents
seed: 1
sessions: 128
questions: 8
prompt_tokens: 100000
concurrency: [8, 16, 32, 64]
stall_s: 1800  # with no cache, the last of 64 requests waits for 63 prefills
arms: [hbm, vllm-dram, vllm-fs, nvme]
dram: 64GiB
disk: 4TB
