from kvgrid.engine.token_counts import MISS_REASONS as MISS_REASONS  # SHIM
from kvgrid.engine.token_counts import TokenCounts

Account = TokenCounts  # SHIM
