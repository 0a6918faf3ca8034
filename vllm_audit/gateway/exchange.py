# SPDX-License-Identifier: Apache-2.0
"""One audited request, from the app to the provider and back."""

import asyncio
import json
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from vllm_audit.config import Provider
from vllm_audit.gateway.asking import Ask, Json
from vllm_audit.gateway.discovery import Discovery, subject_of
from vllm_audit.gateway.events import EventFilter, stripped
from vllm_audit.gateway.forwarding import (
    Upstream,
    begin_reply,
    break_off,
    pass_rest,
    passed_on,
)
from vllm_audit.gateway.recorder import Recorder
from vllm_audit.sample import RESPONSES, Sample
from vllm_audit.store.offers import Level, Offer

MAX_ANSWER_BYTES = 128 * 2**20
# What a provider says to a field that it does not know, or to another's profile.
_REFUSALS = 400, 409, 422


@dataclass
class Exchange:
    name: str
    provider: Provider
    route: str
    request: web.Request
    upstream: Upstream
    discovery: Discovery
    recorder: Recorder

    async def run(self, fields: Json, body: bytes) -> web.StreamResponse:
        self._key = self.name, subject_of(fields, self.route)
        self._offer = self.discovery.offer(self._key)
        self._ask, reply = await self._send(fields, body)
        self._parts: list[bytes] = []
        self._size = 0
        async with reply:
            if reply.status != 200:
                return await pass_rest(
                    self.request, reply, await begin_reply(self.request, reply)
                )
            if reply.content_type == "text/event-stream":
                return await self._relay_stream(reply)
            return await self._relay_whole(reply)

    async def _send(
        self, fields: Json, body: bytes
    ) -> tuple[Ask, aiohttp.ClientResponse]:
        """What we add must never fail a request, so the last try adds nothing."""
        offer = self._offer
        levels = [offer.level, Level.NOTHING] if offer else reversed(Level)
        tried = []
        for level in levels:
            ask = Ask(fields, self.route, level, offer.profile if offer else None)
            if ask.added.keys() in tried:
                continue
            tried.append(ask.added.keys())
            data = json.dumps(ask.sent).encode() if ask.added else body
            reply = await self.upstream.send(data)
            if not ask.added or reply.status not in _REFUSALS:
                break
            reply.close()
        return ask, reply

    def _keep(self, data: bytes) -> bool:
        self._parts.append(data)
        self._size += len(data)
        return self._size <= MAX_ANSWER_BYTES

    async def _relay_whole(self, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        async for data in reply.content.iter_any():
            if not self._keep(data):
                response = await begin_reply(self.request, reply)
                return await self._give_up(reply, response, self._parts)
        self._parts = [body := b"".join(self._parts)]
        body = stripped(body, self._ask) or body
        await self._record(is_whole=True)
        return web.Response(body=body, headers=passed_on(reply.headers))

    async def _relay_stream(self, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        response, events = (
            await begin_reply(self.request, reply),
            EventFilter(self._ask),
        )
        try:
            while not events.ending and (data := await reply.content.readany()):
                if not self._keep(data):
                    return await self._give_up(reply, response, [events.rest(), data])
                await response.write(events.feed(data))
        except (asyncio.CancelledError, ConnectionResetError):
            # Many apps leave at the finish reason.
            if self._ask.has_finished and self._ask.sent.get("n") in (None, 1):
                await self._record(is_whole=False)
            else:
                self.recorder.skip(self.name, "client_left")
            raise
        except aiohttp.ClientError:
            # Or a provider could dodge every check by breaking off at the very end.
            await self._record(is_whole=False)
            await response.write(events.rest())
            break_off(self.request)
            return response
        await self._record(is_whole=True)
        await response.write(events.rest())
        return await pass_rest(self.request, reply, response)

    async def _give_up(
        self,
        reply: aiohttp.ClientResponse,
        response: web.StreamResponse,
        held: list[bytes],
    ) -> web.StreamResponse:
        self._parts, self._size = [], 0
        self.recorder.skip(self.name, "too_large")
        await self._record(is_whole=False, lapse="Its answer is too large to check.")
        while held:
            await response.write(held.pop(0))
        return await pass_rest(self.request, reply, response)

    async def _record(self, is_whole: bool, lapse: str | None = None) -> None:
        ask, offer, provider = self._ask, self._offer, self.provider
        if is_whole and (ask.has_finished or ask.route == RESPONSES):
            self.discovery.observe(self._key, ask, self.upstream.authorization)
        if not self.recorder.picks(self.name):
            return
        draw = ask.draw_under(
            provider.draw or (offer or Offer(level=ask.level_shown)).draw
        )
        model = ask.sent.get("model")
        sample = Sample(
            self.name,
            self.route,
            ask.sent,
            b"".join(self._parts).decode(errors="replace"),
            draw,
            provider.models.get(model) if isinstance(model, str) else None,
            # The operator has this promise from a provider that cannot refuse a pin.
            provider.profile or None
            if "profile" not in ask.sent and ask.level
            else None,
            lapse or self._lapse(is_whole),
            self._key[1],
        )
        await self.recorder.save(
            sample, self._size + (self.request.content_length or 0)
        )

    def _lapse(self, is_whole: bool) -> str | None:
        ask, offer = self._ask, self._offer
        if offer is None:
            return None
        if ask.level < offer.level:
            return (
                "It refused the seed, the id or the profile that it is known to take."
            )
        wants_ids = offer.level is Level.TOKEN_IDS and ask.can_have_ids
        if is_whole and wants_ids and not ask.has_ids:
            return "It left out the token ids that it is known to give."
        return None
