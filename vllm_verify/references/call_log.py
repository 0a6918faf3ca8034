# SPDX-License-Identifier: Apache-2.0
"""Tapes all that a reference tells the judge of one answer, and plays it back.

Unlike a recorded replay it has the tokenizer's part too, so it gives the same result
for an answer that came as text, or has a finding about its wording.
"""

import base64
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from vllm_verify.references import Rendering, Vocabulary
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.scores.lists import Lists, Tail
from vllm_verify.verdicts import BadRequest, CheckFailed, Effect, Fault, Reason
from vllm_verify.wire.canonical import hash_value
from vllm_verify.wire.choices import Answer
from vllm_verify.wire.request import Job
from vllm_verify.wire.shapes import Json

_FACTS = [
    each.name
    for each in fields(Rendering)
    if each.name not in ("vocabulary", "other_readings")
]
_NARROW = {"float64": "<f4", "int64": "<i4"}
_LARGEST_COUNT = 2**24


class NotInCallLog(BadRequest):
    """The judge asks something that it did not ask when the log was made."""


class CallLog:
    """`calls` has each question, as a name and a hash, with what it `gave` or `raised`.
    The same question may get two answers, so their order counts."""

    def __init__(self, calls: list[Json], is_playing: bool) -> None:
        self._calls, self._is_playing = calls, is_playing
        self._left: dict[tuple[str, str], list[Json]] = {}
        for call in calls:
            self._left.setdefault((call["call"], call["of"]), []).append(call)

    async def ask(self, name: str, of: Any, live: Callable[[], Awaitable[Any]]) -> Any:
        """`live` gives JSON, and is not called while the log plays."""
        call = {"call": name, "of": hash_value(of)[:32]}
        if self._is_playing:
            return self._play(call)
        try:
            self._calls.append(call | {"gave": (gave := await live())})
        except CheckFailed as failure:
            self._calls.append(call | {"raised": _pack_failure(failure)})
            raise
        return gave

    async def lists(
        self, name: str, tokens: list[int], live: Callable[[], Awaitable[Lists]]
    ) -> Lists:
        async def packed() -> Json:
            return {name: _packed(value) for name, value in vars(await live()).items()}

        own = _unpacked(await self.ask(name, tokens, packed))
        return Lists(**own | {"tails": tuple(Tail(*tail) for tail in own["tails"])})

    def _play(self, call: Json) -> Any:
        if not (left := self._left.get((call["call"], call["of"]))):
            raise NotInCallLog(f"The recorded `{call['call']}` is of another answer.")
        found = left.pop(0) if len(left) > 1 else left[0]
        if "raised" in found:
            raise _unpack_failure(found["raised"])
        return found["gave"]


@dataclass
class _LoggedVocabulary(Vocabulary):
    log: CallLog
    live: Any = None

    async def encode(self, text: str) -> list[int]:
        return [*await self.log.ask("encode", text, lambda: self.live.encode(text))]

    async def decode(self, tokens: Sequence[int]) -> str:
        own = list(map(int, tokens))
        return await self.log.ask("decode", own, lambda: self.live.decode(tokens))

    async def texts(self, tokens: Sequence[int]) -> list[str]:
        own = list(map(int, tokens))
        return [*await self.log.ask("texts", own, lambda: self.live.texts(tokens))]

    async def ids_of(self, pieces: Sequence[bytes]) -> list[int]:
        own = " ".join(piece.hex() for piece in pieces)
        return [*await self.log.ask("ids_of", own, lambda: self.live.ids_of(pieces))]


@dataclass(kw_only=True)
class LoggedRendering(Rendering):
    log: CallLog
    live: Any = None
    scores_as: str = "score"

    @classmethod
    def recording(cls, live: Rendering, log: CallLog) -> Self:
        facts = {name: getattr(live, name) for name in _FACTS}
        vocabulary = live.vocabulary and _LoggedVocabulary(log, live.vocabulary)
        return cls(**facts, vocabulary=vocabulary, log=log, live=live)

    def facts(self) -> Json:
        return {name: getattr(self, name) for name in _FACTS} | {
            "vocabulary": self.vocabulary is not None,
            "end_ids": sorted(self.end_ids),
            "defaults": dict(self.defaults),
        }

    @classmethod
    def playing(cls, facts: Json, log: CallLog) -> Self:
        if max(facts["vocab_size"], facts["prompt_length"] or 0) > _LARGEST_COUNT:
            raise BadRequest("No model has so large a vocabulary or prompt.")
        markers = facts["reasoning_markers"]
        own: Json = {
            "reasoning_markers": markers and tuple(markers),
            "vocabulary": _LoggedVocabulary(log) if facts["vocabulary"] else None,
            "end_ids": frozenset(facts["end_ids"]),
        }
        return cls(**facts | own, log=log)

    async def check_delivery(
        self, answer: Answer, tokens: list[int]
    ) -> list[CheckFailed] | None:
        async def live() -> Any:
            found = await self.live.check_delivery(answer, tokens)
            return found and [[_pack_failure(f), f.effect.value] for f in found]

        gave = await self.log.ask("bindings", tokens, live)
        return gave and [_unpack_failure(f, Effect(e)) for f, e in gave]

    async def templated(self, chat: Json) -> list[int] | None:
        gave = await self.log.ask("template", chat, lambda: self.live.templated(chat))
        return gave and [*gave]

    def with_prompt(self, prompt: list[int]) -> Self:
        return replace(
            super().with_prompt(prompt),
            live=self.live and self.live.with_prompt(prompt),
            scores_as=f"score after {hash_value(prompt)[:16]}",
        )

    async def score(self, tokens: list[int], listed: np.ndarray) -> Lists:
        return await self.log.lists(
            self.scores_as, tokens, lambda: self.live.score(tokens, listed)
        )


@dataclass(frozen=True, kw_only=True)
class LoggedSuspect(SuspectModel):
    reference: Any = None
    logs: Mapping[int, CallLog]
    """By choice."""
    live: Any = None

    async def score(
        self, job: Job, claimed: Rendering, tokens: list[int], like: Lists
    ) -> Lists:
        return await self.logs[job.request.choice].lists(
            f"score by {self.name}",
            tokens,
            lambda: self.live.score(job, claimed, tokens, like),
        )


def _pack_failure(failure: CheckFailed) -> list[str]:
    return [failure.reason.value, failure.detail, failure.fault.value]


def _unpack_failure(packed: list[str], effect: Effect | None = None) -> CheckFailed:
    reason, detail, fault = packed
    return CheckFailed(Reason(reason), detail, Fault(fault), effect)  # type: ignore[call-arg]


@np.errstate(over="ignore")
def _packed(value: Any) -> Any:
    """As decimals, an answer's lists would be five times the size."""
    if isinstance(value, tuple):
        return list(map(_packed, value))
    if not isinstance(value, np.ndarray):
        return value
    stored = value.astype(_NARROW.get(value.dtype.name, value.dtype))
    if not np.array_equal(stored, value, equal_nan=True):
        stored = value
    return {
        "dtype": value.dtype.name,
        "stored_as": stored.dtype.str,
        "shape": list(value.shape),
        "base64": base64.b64encode(stored.tobytes()).decode(),
    }


def _unpacked(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unpacked, value))
    if not isinstance(value, dict):
        return value
    if "base64" not in value:
        return {name: _unpacked(each) for name, each in value.items()}
    if value["dtype"] not in ("float32", "float64", "int32", "int64"):
        raise BadRequest("A recorded list must hold numbers.")
    stored = np.frombuffer(base64.b64decode(value["base64"]), value["stored_as"])
    return stored.reshape(value["shape"]).astype(value["dtype"])
