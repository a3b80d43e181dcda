"""The DRAM tier: one arena of shared memory for each node."""
