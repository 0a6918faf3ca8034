# SPDX-License-Identifier: Apache-2.0
"""When a probe knows enough of a provider. Each list has its standing, and those of
its upstreams."""

from vllm_audit.standing.provider import TOKENS_TO_CLEAR
from vllm_audit.standing.summary import Summary


def is_known(
    at_start: list[Summary], before: list[Summary], now: list[Summary], spent: int
) -> bool:
    """`before` is from before the last few answers."""
    first, last = ({own.name: own for own in each} for each in (at_start, before))
    for own in now:
        earlier = last.get(own.name, fresh := Summary(own.name)).standing
        was = first.get(own.name, fresh).standing
        if own.standing.checked == earlier.checked:
            continue  # More of the same would tell nothing either.
        state, evidence = own.standing.state, own.standing.ledger.distance.log10_total
        # What earlier runs found may no longer hold.
        is_old = state == was.state and spent < TOKENS_TO_CLEAR
        nears_proof = evidence > max(earlier.ledger.distance.log10_total, 0)
        if state != "fraud" and (state == "unchecked" or is_old or nears_proof):
            return False
    return True
