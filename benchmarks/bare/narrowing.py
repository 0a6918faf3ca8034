# SPDX-License-Identifier: Apache-2.0
"""Judges by a server's stock routes, with its lists cut to each of several lengths."""

import asyncio
from collections.abc import Sequence

import aiohttp

from tests.support.servers import SMALL_MODEL, Server
from tests.support.traffic import Json
from vllm_verify.client import Client
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import load_policy
from vllm_verify.references.served import ServedReference
from vllm_verify.references.served.connection import Connection
from vllm_verify.references.served.local_tokenizer import LocalTokenizer
from vllm_verify.scores.lists import Lists

_AT_ONCE = 8


class _Narrowed(ServedReference):
    """Each answer is scored once, for all lengths."""

    width = 20
    scored: dict[tuple[int, ...], Lists] = {}

    async def score(self, prompt: list[int], tokens: list[int]) -> Lists:
        if (key := (*prompt, -1, *tokens)) not in self.scored:
            self.scored[key] = await super().score(prompt, tokens)
        own, size = self.scored[key], (await self.ready()).scorer.tokenizer.size
        return Lists.of_raw(
            own.ids[:, : self.width], own.logprobs[:, : self.width], own.token, size
        )


async def judge_by_lists(
    server: Server, bodies: list[Json], widths: Sequence[int], policy: str
) -> dict[str, list[Json]]:
    async with aiohttp.ClientSession() as http:
        connection = Connection(Client(http, server.url, server.headers))
        reference = _Narrowed(
            connection, own_name=server.model, tokenizer=LocalTokenizer(SMALL_MODEL)
        )
        judge, slots, found = (
            Judge(reference, load_policy(policy)),
            asyncio.Semaphore(_AT_ONCE),
            {},
        )

        async def validate(body: Json) -> Json:
            async with slots:
                return (await judge.validate(body)).model_dump(mode="json")

        for reference.width in widths:
            found[f"lists of {reference.width}"] = await asyncio.gather(
                *map(validate, bodies)
            )
    return found
