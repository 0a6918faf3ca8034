# SPDX-License-Identifier: Apache-2.0
"""A server as a reference, in the best way that it allows."""

import asyncio
from typing import Any

from vllm_verify.references import Reference, Rendering
from vllm_verify.references.chat.live import ChatReference
from vllm_verify.references.served import ServedReference
from vllm_verify.references.served.backoff import RecentFailures
from vllm_verify.references.served.connection import ReferenceFailed, Unusable
from vllm_verify.wire.request import Job


class AnyServer(Reference):
    """It scores answers if it can, and else it chats. An outage settles nothing."""

    def __init__(self, scoring: ServedReference, chatting: ChatReference) -> None:
        self.scoring, self._chatting = scoring, chatting
        self._found: ServedReference | ChatReference | None = None
        self._finding, self._failures = asyncio.Lock(), RecentFailures(60)
        self.address = scoring.address
        self.why_only_chats: str | None = None

    @property
    def model(self) -> str | None:
        return (self._found or self.scoring).model

    @property
    def chatting(self) -> ChatReference | None:
        """If it has been found to do no more."""
        return self._chatting if self.why_only_chats else None

    async def ready(self) -> ServedReference | ChatReference:
        """Its CheckFailed says what the server lacks."""
        async with self._finding:
            if self._found is None:
                with self._failures.trying():
                    self._found = await self._find()
            return self._found

    async def render(self, job: Job, request: dict[str, Any]) -> Rendering:
        self.scoring.names.check(job, None)  # Even while it is down.
        return await (await self.ready()).render(job, request)

    async def answer(self, request: dict[str, Any]) -> Any:
        return await self.scoring.answer(request)

    async def confirm(self, tolerance: float | None) -> None:
        if self._found is self.scoring:
            await self.scoring.confirm(tolerance)

    async def _find(self) -> ServedReference | ChatReference:
        if lack := await self._why_it_cannot_score():
            try:
                await self._chatting.ready()
            except ReferenceFailed as failure:
                raise ReferenceFailed(
                    f"{failure.problem} It cannot score answers either: it {lack}"
                ) from None
            # The first try may have met an outage that has just ended.
            self.why_only_chats = await self._why_it_cannot_score()
        return self.chatting or self.scoring

    async def _why_it_cannot_score(self) -> str | None:
        try:
            await self.scoring.ready(at_once=True)
        except Unusable as failure:
            return failure.problem
        return None
