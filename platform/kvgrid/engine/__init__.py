"""Everything that imports vLLM. This file stays empty so that importing the package costs nothing."""
