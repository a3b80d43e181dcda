"""The Serve deployment that runs one vLLM engine."""
