"""Asks vLLM how it would lay out a model's KV cache on an H100, with no GPU and no weights.

    python -m kvgrid.engine.without_gpu MODEL [vLLM's flags]

That prints a `report.KvReport` as one line of JSON. vLLM's own engine core builds the model on PyTorch's meta device
under its CUDA platform, and kvgrid's connector registers the pages. No kernel runs.

A process that calls `h100.pretend()` can run no real engine afterwards, so give this work a process of its own.
"""
