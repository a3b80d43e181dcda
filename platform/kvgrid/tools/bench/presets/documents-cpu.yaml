# The Dell, AMD and Micron long-document study, shrunk for two CPU cores.
workload: documents
seed: 1
scale: 1/128
context_tokens: 1024
sessions: 24
questions: 2
prompt_tokens: 100000
output_tokens: 256
concurrency: [1, 4]
windows: 2
arms: [hbm, nvme]
hbm_tokens: 4096
dram: 256MiB
disk: 4GiB
chunk_tokens: 16
