# SPDX-License-Identifier: Apache-2.0
"""Finds out what each provider supports, from the app's own requests."""

import asyncio
import hashlib
import json
import time

import aiohttp

from vllm_audit.checking.validators import Validators
from vllm_audit.config import Config
from vllm_audit.gateway.asking import Ask, Json
from vllm_audit.store.database import Database
from vllm_audit.store.offers import Level, Offer, all_offers, raise_offer
from vllm_verify.client import Client

Key = tuple[str, str]

_FIXED_LEVELS = {"contract": Level.INFERENCE_ID, "vllm": Level.TOKEN_IDS}
_PIN_RETRY_SECONDS = 600


def subject_of(request: Json, route: str) -> str:
    """One provider may run each model, and each route, on another engine."""
    return hashlib.sha256(
        json.dumps([route, request.get("model")]).encode()
    ).hexdigest()[:16]


class Discovery:
    def __init__(
        self,
        config: Config,
        db: Database,
        http: aiohttp.ClientSession,
        validators: Validators,
    ) -> None:
        self._providers, self._db = config.providers, db
        self._http, self._validators = http, validators
        self._offers: dict[Key, Offer] = {}
        self._unsaved: dict[Key, Offer] = {}
        self._to_pin: dict[Key, dict[str, str]] = {}
        self._pin_tried_at: dict[Key, float] = {}

    def offer(self, key: Key) -> Offer | None:
        """What the operator has fixed, over what has been seen."""
        provider, offer = self._providers[key[0]], self._offers.get(key)
        if provider.draw in _FIXED_LEVELS:
            profile = offer.profile if offer else None
            offer = Offer(level=_FIXED_LEVELS[provider.draw], profile=profile)
        elif provider.draw == "any" and offer:  # It may refuse even a seed.
            offer = Offer(level=min(offer.level, Level.TOKEN_IDS))
        if offer and provider.profile is not None:
            offer = offer.model_copy(update={"profile": provider.profile or None})
        return offer

    def observe(self, key: Key, ask: Ask, authorization: dict[str, str]) -> None:
        """Of a whole answer."""
        known = self._offers.get(key)
        if ask.shows_the_offer and (known is None or ask.level_shown > known.level):
            known = self._offers[key] = self._unsaved[key] = Offer(
                level=ask.level_shown
            )
        can_pin = ask.has_artifact and self._providers[key[0]].profile is None
        if can_pin and known and not known.profile:
            last = self._pin_tried_at.get(key, -_PIN_RETRY_SECONDS)
            if time.monotonic() - last >= _PIN_RETRY_SECONDS:
                self._pin_tried_at[key], self._to_pin[key] = (
                    time.monotonic(),
                    authorization,
                )

    async def sync(self) -> None:
        while self._to_pin:
            await self._pin(*self._to_pin.popitem())
        for key, offer in list(self._unsaved.items()):
            await asyncio.to_thread(raise_offer, self._db, *key, offer)
            if self._unsaved[key] is offer:
                del self._unsaved[key]
        self._offers = await asyncio.to_thread(all_offers, self._db) | self._unsaved

    async def _pin(self, key: Key, authorization: dict[str, str]) -> None:
        """Only a profile that a validator has is of any use."""
        url = self._providers[key[0]].url
        theirs = await Client(self._http, url, authorization).profile()
        if theirs and theirs in await self._validators.profiles():
            self._unsaved[key] = Offer(level=Level.INFERENCE_ID, profile=theirs)
