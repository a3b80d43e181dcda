"""The paced engine: real vLLM on a CPU, which computes nothing and sleeps for as long as a GPU would work."""
