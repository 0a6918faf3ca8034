# SPDX-License-Identifier: Apache-2.0
"""Asks the configured validators, in turn, until one gives a verdict."""

import asyncio
from collections import deque
from collections.abc import Sequence

import aiohttp

from vllm_audit.checking.judges import Judges
from vllm_audit.config import Endpoint
from vllm_audit.sample import Sample
from vllm_verify.client import Cause, Client, Trouble
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.routes import Route


class Validators:
    def __init__(
        self, http: aiohttp.ClientSession, endpoints: Sequence[Endpoint], *own: Judges
    ) -> None:
        clients = (Client(http, e.url, e.authorization) for e in endpoints)
        self._clients = deque[Client | Judges]((*clients, *own))

    async def validate(self, sample: Sample) -> ValidationResponse:
        """Of several troubles, it raises one that may pass."""
        body, route = sample.body() | {"per_position": True}, f"/v1/{sample.route}"
        self._clients.rotate()
        troubles, excuses = [], []
        for client in list(self._clients):
            try:
                result = await client.validate(body, Route(route))
                if result.reason == "validator_error":
                    raise Trouble(Cause.BROKEN, f"{client.address} failed on an answer")
                if result.reason == "reference_failed":  # The answer waits for it.
                    raise Trouble(
                        Cause.UNREACHABLE, f"{client.address}: {result.detail}"
                    )
            except Trouble as trouble:
                troubles.append(trouble)
                continue
            if result.fault != "validator":
                return result
            excuses.append(result)  # Another may have the profile, or more context.
        troubles.sort(key=lambda trouble: list(Cause).index(trouble.cause))
        if excuses and all(trouble.cause in REFUSALS for trouble in troubles):
            return excuses[0]
        raise troubles[0]

    async def profiles(self) -> set[str]:
        found = await asyncio.gather(*(client.profile() for client in self._clients))
        return set(filter(None, found))


# With the counter of each. Such an answer will never get a verdict.
REFUSALS = {Cause.UNKNOWN_MODEL: "unknown_model", Cause.REFUSED: "validator_refused"}
