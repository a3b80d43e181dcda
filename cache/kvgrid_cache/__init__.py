"""The KV cache of one node and the index of all nodes. Internal to kvgrid."""
