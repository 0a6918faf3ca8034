# SPDX-License-Identifier: Apache-2.0
"""Buys one provider's answers through the gateway, and keeps the bill and the times."""

import asyncio
import bisect
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

from vllm_audit.checking.background import warn
from vllm_verify.backoff import doubled
from vllm_verify.client import Cause, Client, Trouble, retry
from vllm_verify.evidence.ledger import COVERED
from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.bare import BareAnswer, read_bare_answer
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json

_BUSY = 429, 503, 529
_MOST_TRIES, _LONGEST_WAIT_SECONDS, _MOST_BYTES = 8, 600, 2**24
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_OUTPUT = re.compile(rb'"(?:content|reasoning\w*|arguments)"\s*:\s*"[^"]')

_Arrivals = list[tuple[int, float]]
"""The bytes so far and the seconds, as each part of a reply comes."""


class ProviderFailed(Exception):
    def __init__(self, message: str, cause: Cause | None = None) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass
class Buyer:
    name: str
    client: Client
    model: str = ""
    problem: str | None = None
    """Why its run ended early."""
    output_tokens: int = 0
    prompt_tokens: int = 0
    _waits: list[float] = field(default_factory=list)
    _later_tokens: int = 0
    _later_seconds: float = 0.0
    _streams: bool = True
    _asked: int = 0
    _unanswered: int = 0

    async def list_models(self) -> list[str]:
        content = await self._send("/v1/models", None, [])
        with suppress(ValueError, LookupError, TypeError):
            if names := [str(card["id"]) for card in json.loads(content)["data"]]:
                return names
        raise ProviderFailed("It lists no model. Name one with --model.")

    async def ask_all(self, requests: Sequence[Json]) -> list[BareAnswer | None]:
        """Or it raises ProviderFailed, if all of them fail, or many have by now."""
        found = await asyncio.gather(*map(self._try, requests))
        failures = [each for each in found if isinstance(each, ProviderFailed)]
        if failures and len(failures) == len(found):
            if not (self._streams and failures[0].cause is Cause.REFUSED):
                raise failures[0]
            self._streams = False
            return await self.ask_all(requests)
        answers = [each if isinstance(each, BareAnswer) else None for each in found]
        self._asked += len(answers)
        self._unanswered += answers.count(None)
        # Or a cheat would answer only where its own model is sure.
        if self._unanswered > max(len(answers), (1 - COVERED) * self._asked):
            raise ProviderFailed(
                f"It gave no answer to {self._unanswered} of {self._asked} requests."
            )
        return answers

    async def try_all(self, requests: Sequence[Json]) -> None:
        """Any of them may be refused."""
        await asyncio.gather(*map(self._try, requests))

    def as_json(self) -> Json:
        speed = self._later_seconds and self._later_tokens / self._later_seconds
        wait = round(median(self._waits), 3) if self._waits else None
        spent = {"output": self.output_tokens, "prompt": self.prompt_tokens}
        return {
            "problem": self.problem,
            "first_token_seconds": wait,
            "tokens_per_second": round(speed, 1) if speed else None,
            "tokens_spent": spent,
        }

    async def _try(self, request: Json) -> BareAnswer | ProviderFailed | None:
        """None for a reply that is no answer. The judge says what is wrong with it."""
        body = request | {"model": self.model} | (_STREAM if self._streams else {})
        arrivals: _Arrivals = []
        try:
            content = await self._send(Route.CHAT, body, arrivals)
        except ProviderFailed as failure:
            return failure
        answer = None
        with suppress(BadRequest, CheckFailed):
            answer = read_bare_answer(content.decode(errors="replace"))
        usage = answer and answer.usage
        tokens = max(usage.completion_tokens, 1) if usage else request["max_tokens"]
        self.output_tokens += tokens
        self.prompt_tokens += usage.prompt_tokens if usage else 0
        if answer and answer.chunk_sizes is not None:
            self._note_times(content, arrivals, tokens)
        return answer

    def _note_times(self, content: bytes, arrivals: _Arrivals, tokens: int) -> None:
        if places := [found.end() for found in _OUTPUT.finditer(content)]:
            first, last = (
                arrivals[bisect.bisect_left(arrivals, (places[n], 0))][1]
                for n in (0, -1)
            )
            self._waits.append(first)
            if last > first:
                self._later_tokens += tokens - 1
                self._later_seconds += last - first

    async def _send(self, path: str, body: Any, arrivals: _Arrivals) -> bytes:
        async def once() -> bytes:
            start = time.monotonic()
            arrivals.clear()
            return await self.client.send(
                path,
                body and json.dumps(body).encode(),
                _MOST_BYTES,
                lambda size: arrivals.append((size, time.monotonic() - start)),
            )

        return await retry(once, partial(self._pause_after, path))

    def _pause_after(self, path: str, trouble: Trouble, tries: int) -> float:
        problem = f"failed on {path}"
        wait = trouble.retry_after or doubled(1, tries - 1, _LONGEST_WAIT_SECONDS)
        if wait > _LONGEST_WAIT_SECONDS:
            problem += f", and asks for a wait of {wait:,.0f} s"
        elif trouble.status in _BUSY and tries < _MOST_TRIES:
            warn(
                f"{self.name} {problem} with {trouble.status}", f"waiting {wait:.0f} s"
            )
            return wait
        advice = ""
        if trouble.cause is Cause.KEY_REFUSED:
            advice = f" Give its key with --provider-key-env {self.name}=VAR."
        said = str(trouble).rstrip(".")
        raise ProviderFailed(f"It {problem}. {said}.{advice}", trouble.cause)
