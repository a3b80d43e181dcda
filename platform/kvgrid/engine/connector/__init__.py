"""The out-of-tree KV connector, which runs inside vLLM's scheduler and worker processes."""
