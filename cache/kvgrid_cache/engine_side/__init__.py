"""What an engine's scheduler holds in the arena. Free of vLLM, which kvgrid.engine adapts to it."""
