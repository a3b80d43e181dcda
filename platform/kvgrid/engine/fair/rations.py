"""Divides one step between tenants, before vLLM fills it."""

from collections.abc import Mapping, Sequence

from vllm.v1.request import Request

from kvgrid.engine.fair.accounts import Account, Accounts
from kvgrid.engine.fair.costs import Costs

_SHARE_BESIDE_A_PROMPT = 1 / 32
"""What the throttled tenants' streams get beside another's long prompt, so that they do not stop."""
_LEAST_SHARE_FOR_STREAMS = 1 / 4
"""Of the allowance, this much is divided evenly, so that not even the last tenant's streams stop."""
_RATION_TO_TRY = 1
"""Any ration lets a request begin, with the shortest chunk."""


class Rations:
    """Sets each account's `ration` for a step, and says how many tokens a request may then compute."""

    def __init__(self, accounts: Accounts, costs: Costs, min_chunk: int) -> None:
        """A chunk of fewer than `min_chunk` tokens is not worth a step, or not possible."""
        self._accounts = accounts
        self._costs = costs
        self._min_chunk = min_chunk
        self.due: set[Request] = set()
        """The requests of throttled tenants that may decode in this step."""

    def divide(
        self, ranked: Sequence[Account], prompt_tokens: Mapping[Account, int], budget: int, floods_rest: bool
    ) -> None:
        """`prompt_tokens` are what each account could compute now, and `budget` is what all together may.

        With `floods_rest`, the throttled accounts get nothing.
        """
        self.due.clear()
        if any(account.is_stuck for account in prompt_tokens):
            budget -= self._min_chunk  # vLLM looks at its queues only while it has tokens left
        wanted = {account: tokens for account, tokens in prompt_tokens.items() if not account.is_stuck}
        budget = max(budget, self._min_chunk)
        left = budget
        for account in ranked:
            if not account.is_throttled:
                account.ration = left
                left = max(0, left - wanted.get(account, 0))
        throttled = [account for account in ranked if account.is_throttled]
        if floods_rest:
            for account in throttled:
                account.ration = 0
        elif throttled:
            taken = budget - left
            allowance = self._accounts.allowance
            pool = min(allowance, max(allowance - taken, taken * _SHARE_BESIDE_A_PROMPT))
            self._divide_allowance(throttled, wanted, pool, has_prompts=left > 0 and taken < allowance)

    def chunk(self, account: Account, start: int, tokens: int, is_divisible: bool) -> int:
        """How many of a prompt's `tokens` from `start` on to compute. They are taken from the account's ration."""
        if account.ration <= 0:
            return 0
        weight = self._costs.prefill(start, 1) if account.is_throttled else 1
        if is_divisible:
            tokens = min(tokens, max(self._min_chunk, int(account.ration / weight)))
        account.ration -= tokens * weight
        if account.ration < self._min_chunk * weight:
            account.ration = 0
        return tokens

    def _divide_allowance(
        self, throttled: Sequence[Account], prompt_tokens: Mapping[Account, int], pool: float, has_prompts: bool
    ) -> None:
        least_for_streams = pool * _LEAST_SHARE_FOR_STREAMS / len(throttled)
        for account in throttled:
            wanted = prompt_tokens.get(account, 0) if has_prompts else 0
            for_prompts = min(wanted, pool / 2)
            decoding = self._choose_streams(account, max(least_for_streams, pool - for_prompts))
            self._accounts.charge(account, decoding)
            pool = max(for_prompts, pool - decoding)
            least_ration = _RATION_TO_TRY if account.is_stuck else 0
            account.ration = max(pool, least_ration) if has_prompts else 0
            pool = max(0, pool - wanted)

    def _choose_streams(self, account: Account, ration: float) -> float:
        """Takes those that have waited longest, and returns their cost."""
        chosen = []
        cost = 0.0
        for request in account.running:
            if cost >= ration:
                break
            if not request.is_prefill_chunk:
                chosen.append(request)
                cost += self._costs.decode(1, request.num_computed_tokens) + len(request.spec_token_ids)
        for request in chosen:
            account.running.move_to_end(request)
        self.due.update(chosen)
        return cost
