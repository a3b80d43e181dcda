from kvgrid.engine.bypass import cache_identity as cache_identity  # SHIM
