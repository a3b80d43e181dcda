# The GMI Cloud and Tensormesh study of interleaved chats. Pass --model, and your machine's budgets.
workload: chat
seed: 1
sessions: 2048
concurrency: 32
requests: 10000
arms: [hbm, dram, nvme]
dram: 64GiB
disk: 4TB
