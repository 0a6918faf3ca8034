# SPDX-License-Identifier: Apache-2.0
"""Which model a reference serves, by its /v1/models."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from vllm_verify.client import Cause
from vllm_verify.references.served.connection import (
    Connection,
    ReferenceFailed,
    Refused,
    Unusable,
)
from vllm_verify.verdicts import UnknownModel
from vllm_verify.wire.request import Job


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    max_model_len: int | None = None
    context_length: int | None = None
    context_window: int | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


class ServedModel(NamedTuple):
    name: str
    aliases: frozenset[str] = frozenset()
    context: int | None = None


@dataclass(frozen=True)
class ModelNames:
    """With only `own`, every request is taken to be for the reference's model."""

    requested: str | None = None
    own: str | None = None
    """The reference's name for it, if that is another."""

    async def find(self, connection: Connection) -> ServedModel:
        name = self.own or self.requested
        try:
            cards = (await connection.call("/v1/models", None, _Cards)).data
        except Unusable as error:
            if name is not None:
                return ServedModel(name)
            if isinstance(error, Refused) and error.cause is Cause.KEY_REFUSED:
                raise
            cards = []
        if name is None:
            if (count := len({card.root or card.id for card in cards})) != 1:
                raise ReferenceFailed(
                    f"lists {count} models, so name one with --model."
                )
            name = cards[0].id
        # A hosted API may serve more than it lists.
        own = next((card for card in cards if card.id == name), _Card(name))
        return ServedModel(
            name,
            frozenset(card.id for card in cards if own.root and card.root == own.root),
            own.max_model_len or own.context_length or own.context_window,
        )

    def in_requests(self, served: ServedModel | None) -> str | None:
        return self.requested or (served.name if served else None)

    def check(self, job: Job, served: ServedModel | None) -> None:
        """Raises UnknownModel, as far as that can be known with or without `served`."""
        name, known = job.model or job.request.model, [self.requested]
        if not self.requested:
            known = [served.name, *served.aliases] if served and not self.own else []
        if known and name not in (None, *known):
            raise UnknownModel(
                f"The request is for `{name}`, and the reference for `{known[0]}`."
            )
