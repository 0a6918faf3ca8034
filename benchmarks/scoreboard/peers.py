# SPDX-License-Identifier: Apache-2.0
"""What token-difr and Gonka's two checks say of a provider's answers.

token-difr runs its own code. Gonka's checks are written from the rules in its source.
"""

import asyncio
import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.scoreboard.engines import prefill
from tests.support.cheats.models import Job, tokenizer
from tests.support.servers import Json, Server
from vllm_verify.samplers import v2
from vllm_verify.scores.similarity import similarity_of
from vllm_verify.wire.logprobs import LogprobTable

LEAST_SIMILARITY = 0.9
# The share that it allows off the winner for DeepSeek and MiniMax, and its quantile.
_TAPE_SHARE, _TAPE_Z = 0.08, 2.576
_LISTED = 5

Lists = list[dict[int, float]]


def fails_the_tape(is_off: np.ndarray) -> bool:
    expected = _TAPE_SHARE * len(is_off)
    spread = math.sqrt(expected * (1 - _TAPE_SHARE))
    return bool(is_off.sum() > expected + _TAPE_Z * spread + 0.5)


def difr_metrics(tokens: list[int], lists: Lists, vocabulary: int) -> list[Any]:
    """For each token of a greedy answer. Its client for Fireworks gets our lists."""
    from token_difr import TokenSequence, verify_outputs_fireworks

    async def create(**_: Any) -> Any:
        rows = [
            {"top_logprobs": [{"token_id": i, "logprob": v} for i, v in row.items()]}
            for row in lists
        ]
        choice = SimpleNamespace(logprobs=SimpleNamespace(content=rows))
        return SimpleNamespace(choices=[choice])

    options: Json = {"temperature": 0, "top_k": 50, "top_p": 0.95, "seed": 42}
    options["client"] = SimpleNamespace(completions=SimpleNamespace(create=create))
    verifying = verify_outputs_fireworks(
        [TokenSequence([], tokens)], vocabulary, model="sold", verbose=False, **options
    )
    return asyncio.run(verifying)[0]


class Answer:
    def __init__(self, record: Json, reference: Server) -> None:
        self.request, (self._choice,) = record["request"], record["response"]["choices"]
        self._tokenizer, messages = tokenizer(reference.model), self.request["messages"]
        self._replay = cache(lambda ids: prefill(reference, messages, [*ids], _LISTED))
        self._tokens = tuple(
            self._choice.get("token_ids")
            or (position["id"] for position in self._choice["logprobs"]["content"])
        )

    def matches(self) -> list[bool]:
        """token-difr reads the text."""
        text = self._choice["message"]["content"]
        if not (tokens := self._tokenizer.encode(text, add_special_tokens=False)):
            return []
        found = difr_metrics(tokens, self._replay(tuple(tokens)), len(self._tokenizer))
        return [token.exact_match for token in found]

    def off_the_winner(self) -> np.ndarray:
        """With the noise that this vLLM draws by, in place of Gonka's Philox."""
        start = len(Job(self.request, self.request["model"]).prompt) - 1
        winners = []
        for position, row in enumerate(self._replay(self._tokens), start):
            ids = np.array([*row], np.uint32)
            noise = v2.noise(self.request["seed"], np.array([position], np.uint32), ids)
            scaled = np.array([*row.values()]) / self.request["temperature"]
            winners.append(ids[(scaled + noise).argmax()])
        return np.array(winners) != self._tokens

    def similarity(self) -> float:
        """Entries are matched by their text, since vLLM lists no ids."""
        numbers: dict[str, int] = {}

        def table(lists: Sequence[dict]) -> LogprobTable:
            own = LogprobTable.empty(len(lists), _LISTED)
            for at, row in enumerate(lists):
                for rank, key in enumerate(
                    sorted(row, key=row.__getitem__)[::-1][:_LISTED]
                ):
                    text = key if isinstance(key, str) else self._tokenizer.decode(key)
                    own.ids[at, rank] = numbers.setdefault(text, len(numbers))
                    own.logprobs[at, rank] = row[key]
            return own

        return similarity_of(table(self._reported()), table(self._replay(self._tokens)))

    def _reported(self) -> list[dict]:
        if artifact := self._choice.get("artifact"):
            return [
                {int(k): float(v) for k, v in own["logprobs"].items() if k.isdigit()}
                for own in artifact["positions"]
            ]
        return [
            {e.get("id", e["token"]): e["logprob"] for e in own["top_logprobs"]}
            for own in self._choice["logprobs"]["content"]
        ]


def cells(records: list[Json], reference: Server, has_stock_draw: bool) -> list[str]:
    answers = [Answer(record, reference) for record in records]
    difr, tape = "n/a: not installed", "n/a: another sampler"
    if find_spec("token_difr"):
        greedy = (own for own in answers if not own.request["temperature"])
        matches = [match for own in greedy for match in own.matches()]
        difr = f"{fmean(matches):.1%} of {len(matches)}"
    if has_stock_draw:
        off = [own.off_the_winner() for own in answers if own.request["temperature"]]
        tape = _failing(
            [*map(fails_the_tape, off)], f"{np.concatenate(off).mean():.0%}"
        )
    values = [own.similarity() for own in answers]
    fails = [value <= LEAST_SIMILARITY for value in values]
    return [difr, tape, _failing(fails, f"{fmean(values):.3f}")]


def _failing(fails: list[bool], mean: str) -> str:
    return f"{sum(fails)} of {len(fails)} ({mean})"
