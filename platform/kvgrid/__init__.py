"""LLM serving on Ray Serve and vLLM with a pooled KV cache. The only public name is `kvgrid.app.build`."""
