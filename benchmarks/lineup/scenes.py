# SPDX-License-Identifier: Apache-2.0
"""One answer, with the noisy lists that a reference and the suspects give along it."""

import asyncio
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.bare.lists import VOCAB_SIZE, at_hand, response_of
from benchmarks.lineup.texts import SUSPECTS, Text, added_nats
from tests.support.cheats.noise import error_sizes, unit_errors
from tests.support.toy_models import position_of
from tests.support.traffic import Json
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.result import ValidationResponse
from vllm_verify.samplers import noises
from vllm_verify.scores.gaps import log_sum
from vllm_verify.scores.lists import Lists

_NUM_REPORTED = 5


class Errors:
    """Cut from one long run of them, which is far quicker than to draw each."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self._run = unit_errors((2**22,), self.rng).astype(np.float32)

    def added(self, logits: np.ndarray, nats: float) -> np.ndarray:
        """One party's, so that two such parties differ by `nats`."""
        start = self.rng.integers(len(self._run) - logits.size)
        own = self._run[start : start + logits.size].reshape(logits.shape)
        sizes = error_sizes(len(logits), added_nats(nats), self.rng)
        return logits + sizes.astype(np.float32)[:, None] * own


@dataclass(frozen=True)
class Scene:
    request: Json
    prompt: list[int]
    tokens: np.ndarray
    reported: tuple[np.ndarray, np.ndarray]
    """The provider's top ids, and their logprobs."""
    lists: dict[str, Lists]
    """Of `real`, and of each suspect."""

    def judged(self, evidence: str, per_position: bool = False) -> ValidationResponse:
        """Under `production`. `evidence` is `tokens`, `seed` or `logprobs`."""
        response = response_of(tokens := self.tokens.tolist(), self.prompt)
        if evidence == "logprobs":
            content = list(map(position_of, tokens, *self.reported))
            response["choices"][0]["logprobs"] = {"content": content}
        body = {
            "request": self.request | {"max_tokens": len(tokens)},
            "response": response,
            "draw": "any" if evidence == "tokens" else "vllm",
            "per_position": per_position,
        }
        own = {name: at_hand(lists, self.prompt) for name, lists in self.lists.items()}
        real = own.pop("real")
        judge = Judge(real, PRODUCTION, [SuspectModel(*each) for each in own.items()])
        return asyncio.run(judge.validate(body))


def scene_of(
    text: Text,
    errors: Errors,
    width: int = 20,
    reference_nats: float | None = None,
    suspect_nats: float | None = None,
    reports: str = "writer",
) -> Scene:
    """The servers are as noisy as the writer, unless that is given."""
    rows, lists = np.arange(len(text.ids)), {}
    for name in sorted(text.logits.keys() & {"real", *SUSPECTS}):
        nats = (reference_nats if name == "real" else suspect_nats) or text.nats
        logprobs = _normalised(text, errors.added(text.logits[name], nats))
        token = logprobs[rows, text.columns]
        lists[name] = Lists.of_raw(*_top(text, logprobs, width), token, VOCAB_SIZE)
    own = text.logits[reports]
    own = own if reports == "writer" else errors.added(own, text.nats)
    reported = _top(text, _normalised(text, own), _NUM_REPORTED)
    tokens = text.ids[rows, text.columns]
    return Scene(text.request, text.prompt, tokens, reported, lists)


def shortened(text: Text, length: int) -> Text:
    logits = {name: rows[:length] for name, rows in text.logits.items()}
    arrays = {n: getattr(text, n)[:length] for n in ("ids", "log_counts", "columns")}
    return replace(text, logits=logits, **arrays)


def redrawn(text: Text, errors: Errors, nats: float, asked: Json, used: Json) -> Text:
    """Each token anew, after the same tokens as before, with fresh noise."""
    seed = asked.get("seed") or int(errors.rng.integers(2**31))
    logits = errors.added(text.logits["quiet"], nats)
    scores = logits - used.get("presence_penalty", 0) * _has_come(text)
    if temperature := used["temperature"]:
        (noise,) = noises("v2", seed, len(text.prompt), text.ids, VOCAB_SIZE)
        scores = _cut(scores / temperature, text.log_counts, used) + noise
    request = {name: text.request[name] for name in ("messages", "max_tokens")}
    return replace(
        text,
        request=request | asked | {"seed": seed},
        nats=nats,
        logits=text.logits | {"writer": logits},
        columns=scores.argmax(1),
    )


def _has_come(text: Text) -> np.ndarray:
    first = np.full(VOCAB_SIZE, rows := len(text.ids))
    first[text.ids[::-1, 0]] = np.arange(rows)[::-1]
    return first[text.ids] < np.arange(rows)[:, None]


def _cut(scaled: np.ndarray, log_counts: np.ndarray, sampling: Json) -> np.ndarray:
    masses = scaled + log_counts
    if not sampling.keys() & {"top_k", "top_p", "min_p"}:
        return masses
    in_order = -np.sort(-scaled, 1)
    least = in_order[:, 0] + np.log(sampling.get("min_p", 1e-30))
    least = np.fmax(least, in_order[:, sampling.get("top_k", 0) - 1])
    shares = np.exp(in_order - log_sum(masses)[:, None]) * (in_order >= least[:, None])
    last = (shares.cumsum(1)[:, :-1] < sampling.get("top_p", 2)).sum(1)
    least = np.fmax(least, in_order[np.arange(len(last)), last])
    return np.where(scaled >= least[:, None], masses, -np.inf)


def _normalised(text: Text, logits: np.ndarray) -> np.ndarray:
    return logits - log_sum(logits + text.log_counts)[:, None]


def _top(text: Text, logprobs: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    places = np.argsort(-logprobs, 1)[:, :width]
    ids, top = (np.take_along_axis(a, places, 1) for a in (text.ids, logprobs))
    return ids, top
