# SPDX-License-Identifier: Apache-2.0
"""Finds out whether the judging servers are up, even while no answer waits."""

import asyncio
from collections import defaultdict

import aiohttp

from vllm_audit.checking.validators import Validators
from vllm_audit.config.settings import Config, Endpoint
from vllm_audit.store.database import Database
from vllm_audit.store.health import note_outages
from vllm_verify.client import Cause, Client, Trouble

EVERY_SECONDS = 15
_REPLY_SECONDS = 10
# A server whose engine hangs may still list its models.
_SILENT_SECONDS = 60


async def ping(
    config: Config,
    db: Database,
    http: aiohttp.ClientSession,
    validators: Validators,
    local_address: str,
) -> None:
    """`local_address` is that of the validator which has the references."""

    def client(endpoint: Endpoint) -> Client:
        return Client(http, endpoint.url, endpoint.authorization, _REPLY_SECONDS)

    servers = [(own.address, own) for own in map(client, config.validators)]
    servers += [(local_address, client(each)) for each in config.references if each.url]
    found = await asyncio.gather(*(_outage(server) for _, server in servers))
    silent = validators.silent_for(_SILENT_SECONDS)
    outages = defaultdict[str, dict[str, str | None]](dict)
    for (address, server), cause in zip(servers, found, strict=True):
        hang = Cause.TIMED_OUT if address in silent else None
        outages[address][server.address] = cause or hang
    await asyncio.to_thread(note_outages, db, outages, local_address)


async def _outage(server: Client) -> str | None:
    """Any other refusal may be of this route alone."""
    try:
        await server.send("/v1/models", most_bytes=1)
    except Trouble as trouble:
        if trouble.status in (0, 401) or trouble.status >= 500:
            return trouble.cause
    return None
