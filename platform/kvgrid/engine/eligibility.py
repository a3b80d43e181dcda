from kvgrid.engine.identity import cache_identity as cache_identity  # SHIM
