"""What an engine or a replica holds of its node's shard. Nothing here imports vLLM: kvgrid.engine adapts it."""
