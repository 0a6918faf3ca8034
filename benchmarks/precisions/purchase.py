# SPDX-License-Identifier: Apache-2.0
"""An app buys answers through the gateway, and watches what it says of the provider."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from openai import OpenAI

from benchmarks.precisions.engines import SOLD
from benchmarks.precisions.prompts import prompts
from tests.support.servers import API_KEY, Json, Server, running

ACCUSED = "suspect", "fraud"
_NAME = "acme"
_LENGTH = 48
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Reading:
    provider: Json
    """Its entry in /api/providers."""
    app_tokens: int

    @property
    def state(self) -> str:
        return self.provider["state"]

    @property
    def greedy_tokens(self) -> int:
        return self.provider["spot_checks"]["output_tokens"]


@dataclass(frozen=True)
class Plan:
    """The app stops in one of the states `until`, or when it has had `most` answers."""

    until: tuple[str, ...]
    fewest: int
    most: int


def buy(
    provider: Server, reference: Server, logprobs: bool, plan: Plan
) -> list[Reading]:
    readings: list[Reading] = []
    with _gateway(provider, reference, logprobs) as gateway:
        app = OpenAI(base_url=f"{gateway.url}/{_NAME}/v1", api_key=API_KEY)
        tokens = 0
        for number, prompt in enumerate(prompts()[: plan.most], 1):
            answer = app.chat.completions.create(
                model=SOLD,
                messages=[{"role": "user", "content": prompt}],
                temperature=0.7,
                max_tokens=_LENGTH,
            )
            assert answer.usage
            tokens += answer.usage.completion_tokens
            readings += (Reading(entry, tokens) for entry in _until_checked(gateway))
            if number >= plan.fewest and readings[-1].state in plan.until:
                break
    return readings


@contextmanager
def _gateway(provider: Server, reference: Server, logprobs: bool) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        command = (
            *(sys.executable, "-m", "vllm_audit", "serve"),
            *("--provider", f"{_NAME}={provider.url}/v1"),
            *("--reference", f"{reference.url}/v1"),
            *("--db", f"sqlite:///{folder}/audit.db"),
            *(() if logprobs else ("--no-logprobs",)),
        )
        with running(command, {"VLLM_AUDIT_REFERENCE_KEY": API_KEY}, "/") as gateway:
            yield gateway


def _until_checked(gateway: Server) -> Iterator[Json]:
    while True:
        time.sleep(_POLL_SECONDS)
        (entry,) = gateway.send("GET", "/api/providers").json()["providers"]
        if entry["waiting"]:  # The reference has failed.
            raise RuntimeError(entry["why"])
        yield entry
        if not entry["pending"]:
            return
