# SPDX-License-Identifier: Apache-2.0
"""Pins a provider's profile for as long as it and a validator both have it."""

import asyncio

import aiohttp

from vllm_audit.checking.validators import Validators
from vllm_audit.config.settings import Config
from vllm_audit.store.database import Database
from vllm_audit.store.shared_profiles import (
    Key,
    all_shared_profiles,
    save_shared_profile,
)
from vllm_verify.backoff import Backoff
from vllm_verify.client import Client

_LONGEST_WAIT_SECONDS = 60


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
        self._read_saved = db.cached(lambda: all_shared_profiles(db))
        self._shared: dict[Key, str | None] = {}
        self._unsaved: dict[Key, str | None] = {}
        self._refused: dict[Key, str | None] = {}
        self._reviews: dict[Key, Backoff] = {}
        self._to_review: dict[Key, dict[str, str]] = {}

    def get(self, key: Key) -> str | None:
        return self._shared.get(key)

    def review_when_due(self, key: Key, authorization: dict[str, str]) -> None:
        backoff = self._reviews.setdefault(key, Backoff(1, _LONGEST_WAIT_SECONDS))
        if not backoff.seconds_left:
            self._to_review[key] = authorization
            backoff.pause()

    def note_refused(self, key: Key, profile: str | None) -> None:
        if self.get(key) == profile:
            self._set(key, None)
        # One that keeps refusing the profile that it shows is not asked more often.
        if self._refused.get(key) != profile:
            self._refused[key] = profile
            self._reviews.pop(key, None)

    async def sync(self) -> None:
        while self._to_review:
            await self._review(*self._to_review.popitem())
        for key, profile in list(self._unsaved.items()):
            await asyncio.to_thread(save_shared_profile, self._db, key, profile)
            if self._unsaved[key] == profile:
                del self._unsaved[key]
        saved = await asyncio.to_thread(self._read_saved)
        self._shared = saved | self._unsaved

    async def _review(self, key: Key, authorization: dict[str, str]) -> None:
        """A server that does not answer changes nothing."""
        url, pin = self._providers[key[0]].url, self.get(key)
        theirs = await Client(self._http, url, authorization).profile() or pin
        ours = await self._validators.profiles()
        is_shared = theirs in ours if ours else theirs == pin
        self._set(key, theirs if is_shared else None)

    def _set(self, key: Key, profile: str | None) -> None:
        if profile != self.get(key):
            self._shared[key] = self._unsaved[key] = profile
