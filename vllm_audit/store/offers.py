# SPDX-License-Identifier: Apache-2.0
"""What each provider is known to support. A provider cannot lower it."""

from enum import IntEnum

import sqlalchemy as sa
from pydantic import BaseModel

from vllm_audit.config import DrawName
from vllm_audit.sample import Sample
from vllm_audit.store.database import Database
from vllm_audit.store.schema import offers
from vllm_verify.result import ValidationResponse

# This many answers that ignore stock vLLM's noise, before any that follows it.
_MISSES_TO_SETTLE = 3


class Level(IntEnum):
    """What a request is given. Each level has all that those before it have."""

    NOTHING = 0
    SEED = 1
    TOKEN_IDS = 2
    INFERENCE_ID = 3


class Offer(BaseModel):
    level: Level
    profile: str | None = None
    misses: int = 0
    follows_stock_noise: bool = False

    @property
    def draw(self) -> DrawName:
        if self.level is Level.INFERENCE_ID:
            return "contract"
        is_stock = self.level is Level.TOKEN_IDS and self.misses < _MISSES_TO_SETTLE
        return "vllm" if is_stock else "any"


def all_offers(db: Database) -> dict[tuple[str, str], Offer]:
    with db.reading() as tx:
        return {
            (row.provider, row.subject): Offer.model_validate_json(row.offer)
            for row in tx.execute(sa.select(offers))
        }


def raise_offer(db: Database, provider: str, subject: str, offer: Offer) -> None:
    row = {"provider": provider, "subject": subject, "offer": offer.model_dump_json()}
    with db.writing() as tx:
        tx.execute(db.insert(offers).values(row).on_conflict_do_nothing())
        if known := _locked(tx, provider, subject):
            known.level = max(known.level, offer.level)
            known.profile = known.profile or offer.profile
            _save(tx, provider, subject, known)


def learn_from(tx: sa.Connection, sample: Sample, result: ValidationResponse) -> None:
    """Token ids do not show that an engine draws as stock vLLM does. Verdicts do."""
    is_sampled = sample.request.get("temperature") != 0
    if not (sample.subject and sample.draw == "vllm" and is_sampled):
        return
    offer = _locked(tx, sample.provider, sample.subject)
    if offer and offer.draw == "vllm" and not offer.follows_stock_noise:
        offer.misses += result.reason == "draw_differs"
        # A short or a dull answer is honest under any seed, and shows nothing.
        evidence = getattr(result.distance, "log10_evidence_as_asked", None) or 0
        offer.follows_stock_noise = result.verdict == "honest" and evidence < -1
        _save(tx, sample.provider, sample.subject, offer)


def _is(provider: str, subject: str) -> sa.ColumnElement[bool]:
    return (offers.c.provider == provider) & (offers.c.subject == subject)


def _locked(tx: sa.Connection, provider: str, subject: str) -> Offer | None:
    text = tx.scalar(
        sa.select(offers.c.offer).where(_is(provider, subject)).with_for_update()
    )
    return text and Offer.model_validate_json(text)


def _save(tx: sa.Connection, provider: str, subject: str, offer: Offer) -> None:
    own = offers.update().where(_is(provider, subject))
    tx.execute(own.values(offer=offer.model_dump_json()))
