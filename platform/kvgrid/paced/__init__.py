"""The paced engine, as far as it needs no vLLM: named GPUs and models, the model folder, and scaled settings."""
