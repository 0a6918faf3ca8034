# SPDX-License-Identifier: Apache-2.0
"""Explains the draws of an answer, with the functions that Stage 1 itself uses."""

from contextlib import suppress
from dataclasses import dataclass, field

from vllm.entrypoints.openai.validation_sampling import (
    ReplayResult,
    has_bounded_support,
    verify_position,
)
from vllm.v1.sample.deterministic_utils import (
    TAIL,
    WEIGHT_SCALE,
    Sha256CounterRNG,
    iter_u64,
    logprobs_to_weights,
    position_seed,
    uint64_below,
)
from vllm.validation.replay import draw_rule
from vllm.validation.rewrites import as_executed
from vllm.validation.wire.artifact import Artifact
from vllm_verify.verdicts import CheckFailed, Verdict
from vllm_verify.wire.request import SentRequest


@dataclass
class ListedToken:
    token: str
    logprob: str
    weight: int | None = None
    """None if a filter drops the token, or there is no draw."""
    interval: tuple[int, int] | None = None
    """The first and last random number that give this token."""


@dataclass
class ExplainedDraw:
    position: int
    verdict: Verdict
    detail: str | None
    seed: str
    reported_token: str
    expected_token: str | None
    generator_output: str | None = None
    """A string, because 64 bits do not survive every JSON reader."""
    random_number: int | None = None
    tail_number: float | None = None
    entries: list[ListedToken] = field(default_factory=list)


class Replayer:
    def __init__(self, request: SentRequest, artifact: Artifact) -> None:
        with suppress(CheckFailed):  # The verdict has already reported it.
            request, _ = as_executed(request, artifact)
        self.artifact = artifact
        self.rule = draw_rule(request, artifact)
        self._base_seed = request.base_seed

    def replay(self, index: int) -> ReplayResult:
        rule, version = self.rule, self.artifact.contract_version
        bounded = rule.greedy or has_bounded_support(rule.top_k, rule.min_p)
        if self.artifact.contract.needs_bounded_support and not bounded:
            reason = f"contract {version} needs top_k or min_p to bound the list"
            return ReplayResult(Verdict.INCONCLUSIVE, reason=reason)
        token, logprobs = self.artifact.positions[index]
        return verify_position(
            logprobs,
            position_seed(self._base_seed, index),
            **vars(rule),
            reported_token=token,
            contract_version=version,
            greedy=rule.greedy,
        )

    def explain(self, index: int) -> ExplainedDraw:
        token, logprobs = self.artifact.positions[index]
        seed, result = position_seed(self._base_seed, index), self.replay(index)
        draw = ExplainedDraw(
            index, result.verdict, result.reason, seed, token, result.expected_token
        )
        draw.entries = [ListedToken(*pair) for pair in sorted(logprobs.items())]
        if result.verdict is Verdict.INCONCLUSIVE:
            return draw

        rule = self.artifact.contract.replay_rule(self.rule)
        weights = logprobs_to_weights(logprobs, **vars(rule))
        start = 0
        for entry in draw.entries:
            entry.weight = weights.get(entry.token)
            if entry.weight:
                entry.interval = start, start + entry.weight - 1
                start += entry.weight
        generator = Sha256CounterRNG.from_seed_string(seed)
        draw.generator_output = str(iter_u64(seed, 1)[0])
        draw.random_number = uint64_below(generator, WEIGHT_SCALE)
        if draw.expected_token == TAIL:
            draw.tail_number = generator.next_unit()
        return draw
