# SPDX-License-Identifier: Apache-2.0
"""What each validator makes of each provider, and which validators to doubt.

A validator with the wrong weights finds evidence against everyone. So one that accuses
several providers, and has found no other to be ok, convicts nobody new.
"""

from collections import defaultdict
from enum import StrEnum, auto
from typing import NamedTuple

import sqlalchemy as sa

from vllm_audit.standing.provider import Standing
from vllm_audit.standing.summary import Summary
from vllm_audit.store.database import update_row
from vllm_audit.store.schema import judgements

_OPINIONS = sa.select(*(c for c in judgements.c if c.name != "standing")).order_by(
    judgements.c.provider
)


class ValidatorId(NamedTuple):
    """A validator. With another profile at the same address, it is another."""

    address: str
    profile: str = ""


class Opinion(StrEnum):
    CLEARS = auto()
    ACCUSES = auto()
    CONVICTS = auto()
    CONVICTED = auto()
    """While it was not in doubt. That stands until it is dismissed."""

    @classmethod
    def of(cls, standing: Standing, before: str | None) -> "Opinion | None":
        if before == cls.CONVICTED:
            return cls.CONVICTED
        if standing.ledger.is_accused:
            return cls.CONVICTS if standing.ledger.is_past_bound else cls.ACCUSES
        # A validator that has once agreed with a provider has shown that it can.
        return cls.CLEARS if standing.state == "ok" or before == cls.CLEARS else None


class DoubtedValidators:
    def __init__(self, tx: sa.Connection) -> None:
        self._of_provider = defaultdict(list)
        accused, has_cleared = defaultdict[ValidatorId, list[str]](list), set()
        for row in tx.execute(_OPINIONS):
            judge = ValidatorId(row.validator, row.profile)
            self._of_provider[row.provider].append((judge, row))
            if row.opinion == Opinion.CLEARS:
                has_cleared.add(judge)
            elif row.opinion:
                # With its dismissed ledgers and its upstreams, a provider is only one.
                name = row.provider.partition("/")[0]
                accused[judge] += [] if name in accused[judge] else [name]
        self.doubted: dict[ValidatorId, list[str]] = {
            judge: names
            for judge, names in accused.items()
            if judge.address and len(names) > 1 and judge not in has_cleared
        }
        """With the providers that each accuses."""

    def confirm_convictions(self, tx: sa.Connection) -> None:
        """Call it before a verdict, which may put a validator in doubt."""
        for name, own in self._of_provider.items():
            for judge, row in own:
                if row.opinion == Opinion.CONVICTS and judge not in self.doubted:
                    update_row(tx, judgements, name, *judge, opinion=Opinion.CONVICTED)

    def summary(self, provider: str, standing: Standing) -> Summary:
        doubted = [judge.address for judge in self.about(provider, standing)]
        return Summary(provider, standing, doubted=doubted)

    def about(self, provider: str, standing: Standing) -> list[ValidatorId]:
        """The doubted validators whose evidence is in this standing, unless the
        provider is a fraud without them."""
        own = self._of_provider[provider]
        if standing.ledger.contradictions or any(
            row.opinion == Opinion.CONVICTED
            or (row.opinion == Opinion.CONVICTS and judge not in self.doubted)
            for judge, row in own
        ):
            return []
        return [j for j, row in own if j in self.doubted and not row.is_set_aside]
