# SPDX-License-Identifier: Apache-2.0
"""One audited request, from the app to the provider and back."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from vllm_audit.gateway.added_fields import ProviderRequest
from vllm_audit.gateway.capture import sample_of
from vllm_audit.gateway.events import EventFilter
from vllm_audit.gateway.forwarding import Downstream, Upstream
from vllm_audit.gateway.planning import Plan
from vllm_audit.gateway.recorder import Recorder
from vllm_audit.gateway.reply_filter import ReplyFilter
from vllm_audit.gateway.spot_checks import SpotChecks
from vllm_verify.wire.routes import Route

MAX_ANSWER_BYTES = 128 * 2**20
# These are about the key, the bill or the load, and those past 501 about an outage, in
# which the first try may have been billed. Any other may be about a field.
_NO_REFUSALS = 401, 402, 407, 408, 429, *range(502, 1000)
_PROVIDER_ERROR = "provider_error"
_BLANKS = b" \t\r\n"
_EVENT_STARTS = b"d", b"e", b"i", b"r", b":"


class _Refused(Exception):
    """Perhaps for what the gateway added. The app has seen none of it."""


@dataclass
class Exchange:
    plan: Plan
    request: web.Request
    upstream: Upstream
    recorder: Recorder
    spot_checks: SpotChecks | None
    _refusal: int = 0
    """The status with which the first try was refused."""

    async def run(self, body: bytes) -> web.StreamResponse:
        """What we add must never fail a request, so a second try adds nothing."""
        outgoing = self.plan.outgoing
        sent = json.dumps(outgoing.sent).encode() if outgoing.added else body
        with suppress(_Refused):
            return await self._try(outgoing, sent)
        return await self._try(ProviderRequest(outgoing.original, outgoing.route), body)

    async def _try(self, outgoing: ProviderRequest, body: bytes) -> web.StreamResponse:
        self._filter, self._size = ReplyFilter(outgoing), 0
        self._parts: list[bytes] = []
        try:
            async with await self.upstream.send(body) as reply:
                self._reply, self._app = reply, Downstream(self.request, reply)
                return await self._relay()
        except ConnectionResetError:  # The app has left.
            raise
        except (aiohttp.ClientError, TimeoutError):
            self._skip(_PROVIDER_ERROR)
            raise

    async def _relay(self) -> web.StreamResponse:
        reply, app = self._reply, self._app
        if reply.status >= 300:
            is_busy = reply.status >= 500 and "Retry-After" in reply.headers
            if reply.status >= 400 and reply.status not in _NO_REFUSALS and not is_busy:
                self._retry_if_possible()
            self._skip(_PROVIDER_ERROR)
            return await app.pass_rest()
        is_stream = reply.content_type == "text/event-stream"
        # Otherwise the headers wait, since the first event may be a refusal.
        if is_stream and self.plan.acceptance.is_sure_of(self._filter.outgoing.added):
            await app.begin()
        try:
            while (data := await reply.content.readany()) and not data.strip(_BLANKS):
                await app.write(data)  # It keeps the connection alive.
            # An app reads what it expects, whatever the content type says.
            start = data.lstrip(_BLANKS + b"\xef\xbb\xbf")[:1]
            if start in _EVENT_STARTS or (is_stream and start != b"{"):
                return await self._relay_stream(data)
            return await self._relay_whole(data)
        except aiohttp.ClientPayloadError:
            if not app.has_begun:
                raise
            self._skip(_PROVIDER_ERROR)
            return await app.break_off()

    async def _relay_whole(self, data: bytes) -> web.StreamResponse:
        while data:
            if not self._keep(data):
                return await self._give_up(self._parts)
            data = await self._reply.content.readany()
        self._parts = [body := b"".join(self._parts)]
        body = self._filter.stripped(body) or body
        if self._filter.is_error:
            self._retry_if_possible()
        await self._record(is_whole=True)
        return await self._app.end_with(body)

    async def _relay_stream(self, data: bytes) -> web.StreamResponse:
        seen, app, events = self._filter, self._app, EventFilter(self._filter)
        try:
            while data:
                if not self._keep(data):
                    return await self._give_up([bytes(events.unread), data])
                ready = events.feed(data)
                if seen.is_error:
                    self._retry_if_possible()
                await app.write(ready)
                data = b"" if events.ending else await self._reply.content.readany()
        except (asyncio.CancelledError, ConnectionResetError):
            # Many apps leave at the finish reason, or at an error.
            is_one = seen.outgoing.sent.get("n") in (None, 1)
            if seen.is_error or (seen.has_finished and is_one):
                await self._record(is_whole=False)
            else:
                self._skip("client_left")
            raise
        except aiohttp.ClientError:
            # Or a provider could dodge every check by breaking off at the very end.
            rest = events.rest()
            await self._record(is_whole=False)
            await app.write(rest)
            return await app.break_off()
        rest = events.rest()
        await self._record(is_whole=True)
        await app.write(rest)
        return await app.pass_rest()

    def _retry_if_possible(self) -> None:
        if self._filter.outgoing.added and not self._app.has_begun:
            self._refusal = self._reply.status
            raise _Refused

    def _skip(self, cause: str) -> None:
        self.recorder.skip(self.plan.key[0], cause)

    def _keep(self, data: bytes) -> bool:
        self._parts.append(data)
        self._size += len(data)
        return self._size <= MAX_ANSWER_BYTES

    async def _give_up(self, held: list[bytes]) -> web.StreamResponse:
        # No validator can read this, so it is held against the provider.
        self._parts, self._size = [b"The answer was too large to keep."], 0
        self._skip("too_large")
        await self._sample(is_whole=False)
        while held:
            await self._app.write(held.pop(0))
        return await self._app.pass_rest()

    async def _record(self, is_whole: bool) -> None:
        plan, seen = self.plan, self._filter
        if seen.is_error:
            if seen.outgoing.added:  # It came too late for a second try.
                plan.note_refusal(self._reply.status)
            return self._skip(_PROVIDER_ERROR)
        if self._refusal:  # Only now is it known not to be the app's own mistake.
            plan.note_refusal(self._refusal)
        elif seen.has_finished or seen.outgoing.route == Route.RESPONSES:
            plan.note_answer(seen, self.upstream.authorization, is_whole)
        standing = await self._sample(is_whole)
        if self.spot_checks:
            self.spot_checks.follow(standing, plan, self.upstream, sum(seen.billed))

    async def _sample(self, is_whole: bool) -> str:
        """Returns the standing that got the answer."""
        plan, seen = self.plan, self._filter
        text = b"".join(self._parts).decode(errors="replace")
        name = self.recorder.names.of(plan.key[0], seen.outgoing.sent, seen.upstream)
        sample = sample_of(name, plan, seen, text, is_whole)
        sample = self.upstream.stamped(sample, self._reply)
        size = self._size + (self.request.content_length or 0)
        await self.recorder.take(sample, size, seen.billed)
        return name
