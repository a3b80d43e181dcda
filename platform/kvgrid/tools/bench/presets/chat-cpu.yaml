# The GMI Cloud and Tensormesh study of interleaved chats, shrunk for two CPU cores.
workload: chat
seed: 1
scale: 1/32
context_tokens: 1024
sessions: 96
concurrency: 2
requests: 280
windows: 4
arms: [hbm, dram, nvme]
hbm_tokens: 2048
dram: 256MiB
disk: 4GiB
chunk_tokens: 16
