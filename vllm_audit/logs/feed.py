# SPDX-License-Identifier: Apache-2.0
"""POST /logs/litellm, where a callback sends LiteLLM's log as it is written."""

import asyncio
import io
from dataclasses import dataclass, replace

from aiohttp import web

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.checking.background import warn
from vllm_audit.config.routers import upstream_named_in
from vllm_audit.config.settings import Config
from vllm_audit.gateway.recorder import Recorder
from vllm_audit.logs.litellm import NOT_GENERATED, PROVIDER_ERROR, Skipped, read_line
from vllm_audit.standing.inspection import UNKNOWN_BILL
from vllm_verify.saved.splitting import Piece, split_objects
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.document import decode_document


@dataclass
class LiteLLMFeed:
    config: Config
    recorder: Recorder

    async def receive(self, request: web.Request) -> web.Response:
        """One line, several, or an array of them. A bad one costs no other."""
        text = io.StringIO((await request.read()).decode(errors="surrogateescape"))
        pieces, problems = await asyncio.to_thread(list, split_objects(text)), []
        for piece in pieces:
            try:
                await self._take(await asyncio.to_thread(self._read, piece), piece)
            except BadRequest as error:
                warn("A line of LiteLLM's log is unreadable", str(error))
                problems.append(str(error))
        # LiteLLM may send all of them again after an error, so any good line is a 200.
        read = len(pieces) - len(problems)
        reply = {"read": read, "unreadable": problems[:10]}
        return web.json_response(reply, status=200 if read else 400)

    def _read(self, piece: Piece) -> AuditedAnswer | Skipped:
        if piece.problem:
            raise BadRequest(piece.problem)
        data = piece.text.encode(errors="surrogateescape")
        return read_line(decode_document(data), self.config)

    async def _take(self, found: AuditedAnswer | Skipped, piece: Piece) -> None:
        recorder = self.recorder
        if isinstance(found, AuditedAnswer):
            upstream = upstream_named_in(found.response)
            standing = recorder.names.of(found.provider, found.request, upstream)
            own = replace(found, provider=standing)
            await recorder.take(own, len(piece.text), UNKNOWN_BILL)
        elif found.cause == PROVIDER_ERROR:
            recorder.skip(*found)
        elif found.cause != NOT_GENERATED:
            recorder.pass_unaudited(*found)
