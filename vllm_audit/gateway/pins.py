# SPDX-License-Identifier: Apache-2.0
"""Pins a provider's profile for as long as it and a validator both have it."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass

import aiohttp

from vllm_audit.checking.validators import Validators
from vllm_audit.config.settings import Config
from vllm_audit.store.database import Database
from vllm_audit.store.shared_profiles import (
    SharedProfile,
    all_shared_profiles,
    save_shared_profile,
)
from vllm_verify.client import Client

Key = tuple[str, str]
"""A provider's name, and a subject."""

_LONGEST_WAIT_SECONDS = 60


@dataclass
class _Schedule:
    due_at: float = 0
    wait: float = 1
    refused: str | None = None


class Pins:
    def __init__(
        self,
        config: Config,
        db: Database,
        http: aiohttp.ClientSession,
        validators: Validators,
    ) -> None:
        self._providers, self._db = config.providers, db
        self._http, self._validators = http, validators
        self._shared: dict[Key, SharedProfile] = {}
        self._unsaved: dict[Key, SharedProfile] = {}
        self._schedules: dict[Key, _Schedule] = defaultdict(_Schedule)
        self._to_review: dict[Key, dict[str, str]] = {}

    def get(self, key: Key) -> str | None:
        shared = self._shared.get(key)
        return shared.profile if shared else None

    def review_when_due(self, key: Key, authorization: dict[str, str]) -> None:
        schedule, now = self._schedules[key], time.monotonic()
        if now >= schedule.due_at:
            self._to_review[key] = authorization
            schedule.due_at = now + schedule.wait
            schedule.wait = min(2 * schedule.wait, _LONGEST_WAIT_SECONDS)

    def note_refused(self, key: Key, profile: str | None) -> None:
        if self.get(key) == profile:
            self._set(key, None)
        # One that keeps refusing the profile that it shows is not asked more often.
        if self._schedules[key].refused != profile:
            self._schedules[key] = _Schedule(refused=profile)

    async def sync(self) -> None:
        while self._to_review:
            await self._review(*self._to_review.popitem())
        for key, shared in list(self._unsaved.items()):
            await asyncio.to_thread(save_shared_profile, self._db, *key, shared)
            if self._unsaved[key] is shared:
                del self._unsaved[key]
        self._shared = (
            await asyncio.to_thread(all_shared_profiles, self._db) | self._unsaved
        )

    async def _review(self, key: Key, authorization: dict[str, str]) -> None:
        """A server that does not answer changes nothing."""
        url, pin = self._providers[key[0]].url, self.get(key)
        theirs = await Client(self._http, url, authorization).profile() or pin
        ours = await self._validators.profiles()
        is_shared = theirs in ours if ours else theirs == pin
        self._set(key, theirs if is_shared else None)

    def _set(self, key: Key, profile: str | None) -> None:
        if profile != self.get(key):
            self._shared[key] = self._unsaved[key] = SharedProfile(profile=profile)
