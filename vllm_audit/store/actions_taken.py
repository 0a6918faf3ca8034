# SPDX-License-Identifier: Apache-2.0
"""Adds to the summaries what has been done about each provider."""

import json
from collections.abc import Mapping

import sqlalchemy as sa

from vllm_audit.config.fallbacks import BLOCKED, DIVERTED, destination
from vllm_audit.config.routers import split_standing
from vllm_audit.config.settings import Provider
from vllm_audit.standing.spot_costs import SpotCosts
from vllm_audit.standing.summary import Summary
from vllm_audit.store.schema import dismissals


def add_actions(
    tx: sa.Connection, found: Mapping[str, Summary], configured: Mapping[str, Provider]
) -> None:
    query = sa.select(dismissals.c.provider, dismissals.c.shown)
    for name, shown in tx.execute(query.order_by(dismissals.c.ledger)):
        found[name].actions.history.append(json.loads(shown))
    for name, summary in found.items():
        actions, counts = summary.actions, summary.skipped
        actions.diverted = counts.pop(DIVERTED, 0)
        actions.blocked = counts.pop(BLOCKED, 0)
        summary.spot_checks = SpotCosts.taken_from(counts)
        router, upstream = split_standing(name)
        if provider := configured.get(router):
            actions.sent_to = destination(
                configured, router, lambda each: found[each].is_stopped
            )
            if not upstream:
                actions.fallback, actions.block = provider.fallback, provider.block
            elif actions.sent_to == router:
                is_avoided = summary.is_stopped and provider.avoids_frauds
                actions.sent_to = router if is_avoided else name
            actions.is_blocked = actions.sent_to is None
