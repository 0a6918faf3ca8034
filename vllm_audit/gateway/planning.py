# SPDX-License-Identifier: Apache-2.0
"""Decides what each request asks for, from how earlier ones have fared."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import lru_cache
from http import HTTPStatus

from vllm_audit.answers.audited import short_name
from vllm_audit.config.settings import Config, Provider
from vllm_audit.gateway.accepted_fields import Acceptance
from vllm_audit.gateway.added_fields import AddedField, ProviderRequest, room_in
from vllm_audit.gateway.pins import Pins
from vllm_audit.gateway.reply_filter import ReplyFilter
from vllm_audit.store.shared_profiles import Key
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json

# A provider may refuse an added field only beside one of these.
_SHAPING_FIELDS = "stream", "tools", "response_format"
# Its backends may differ, so one answer with no artifact outweighs this many with.
_ARTIFACTS_IN_A_ROW = 100
# One stream in this many shows again whether usage comes unasked.
_STREAMS_WITH_USAGE = 100
_MOST_REMEMBERED = 4096


def route_and_model_key(request: Json, route: Route) -> str:
    """One provider may run each model, and each route, on another engine."""
    names = json.dumps([short_name(route), request.get("model")])
    return hashlib.sha256(names.encode()).hexdigest()[:16]


@dataclass
class LearnedBehavior:
    """Of one provider, for one route and model."""

    by_shape: dict[tuple[bool, ...], Acceptance] = field(default_factory=dict)
    artifacts_to_see: int = 1
    """Before logprobs are no longer needed."""
    streams_to_ask: int = 0
    """For usage. Only a provider that sends none unasked is asked, since the app
    must keep what it would have got."""

    def acceptance_of(self, request: Json) -> Acceptance:
        is_many = request.get("n") not in (None, 1)
        shape = is_many, *(bool(request.get(name)) for name in _SHAPING_FIELDS)
        return self.by_shape.setdefault(shape, Acceptance())


@dataclass
class Plan:
    """The first try at one request, and what is to be learned from it."""

    key: Key
    provider: Provider
    outgoing: ProviderRequest
    required: set[AddedField]
    """By the operator. These are asked for however often they are refused."""
    learned: LearnedBehavior
    acceptance: Acceptance
    pins: Pins

    @property
    def has_learned_pin(self) -> bool:
        return AddedField.PIN in self.outgoing.added and self.provider.profile is None

    def note_refusal(self, status: int) -> None:
        if status != HTTPStatus.CONFLICT or AddedField.PIN not in self.outgoing.added:
            if optional := self.outgoing.added - self.required:
                self.acceptance.note_refused(optional)
        elif self.has_learned_pin:  # The fork says so to another's profile.
            self.pins.note_refused(self.key, self.outgoing.profile)

    def note_answer(
        self, reply: ReplyFilter, authorization: dict[str, str], is_whole: bool
    ) -> None:
        """Of an answer to the first try."""
        outgoing, learned = self.outgoing, self.learned
        self.acceptance.note_taken(outgoing.added)
        if reply.has_artifact:
            learned.artifacts_to_see = max(learned.artifacts_to_see - 1, 0)
            if self.provider.profile is None:
                self.pins.review_when_due(self.key, authorization)
        elif AddedField.ARTIFACT in outgoing.added:
            learned.artifacts_to_see = _ARTIFACTS_IN_A_ROW
        if AddedField.USAGE in outgoing.added:
            learned.streams_to_ask -= 1
        elif is_whole and outgoing.sent.get("stream") and not reply.has_usage:
            learned.streams_to_ask = _STREAMS_WITH_USAGE


class RequestPlanner:
    def __init__(self, config: Config, pins: Pins) -> None:
        self._config, self._pins = config, pins
        self._learned_of = lru_cache(_MOST_REMEMBERED)(lambda key: LearnedBehavior())

    def plan(self, name: str, route: Route, request: Json) -> Plan:
        provider = self._config.providers[name]
        key = name, route_and_model_key(request, route)
        learned = self._learned_of(key)
        profile = self._pins.get(key) if provider.profile is None else provider.profile
        wanted = room_in(request, route) - self._unwanted(provider)
        if not profile:
            wanted.discard(AddedField.PIN)
        if learned.streams_to_ask <= 0:
            wanted.discard(AddedField.USAGE)
        acceptance = learned.acceptance_of(request)
        has_id = request.get("inference_id") is not None or (
            AddedField.ARTIFACT in wanted
            and acceptance.is_sure_of({AddedField.ARTIFACT})
        )
        if has_id and not learned.artifacts_to_see:
            wanted.discard(AddedField.LOGPROBS)
        required = wanted & _required_by(provider)
        added = acceptance.choose(wanted, required)
        outgoing = ProviderRequest(request, route, added, profile)
        return Plan(key, provider, outgoing, required, learned, acceptance, self._pins)

    def _unwanted(self, provider: Provider) -> set[AddedField]:
        config, unwanted = self._config, set()
        if provider.draw in ("vllm", "any") or not config.asks_for_artifacts:
            unwanted |= {AddedField.ARTIFACT, AddedField.PIN}
        if not (config.logprobs if provider.logprobs is None else provider.logprobs):
            unwanted.add(AddedField.LOGPROBS)
        return unwanted


def _required_by(provider: Provider) -> set[AddedField]:
    if provider.draw == "contract":
        return {AddedField.ARTIFACT} | ({AddedField.PIN} if provider.profile else set())
    return {AddedField.SEED, AddedField.TOKEN_IDS} if provider.draw == "vllm" else set()
