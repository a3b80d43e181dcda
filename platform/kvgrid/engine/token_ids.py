from kvgrid.engine.patches.token_ids import accept_token_ids as accept_token_ids  # SHIM
