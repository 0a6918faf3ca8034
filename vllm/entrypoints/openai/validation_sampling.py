# SPDX-License-Identifier: Apache-2.0
"""Stage 1 replay and Gonka's MAE distance. Needs no model and no engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from vllm.v1.sample.deterministic_utils import (
    CONTRACT_1_0,
    CONTRACT_1_1,
    CONTRACT_VERSIONS,
    SEED_DOMAIN,
    TAIL,
    DrawRule,
    Sha256CounterRNG,
    decimal_sample_from_logprobs,
    is_token_id,
    parse_decimal,
    position_seed,
)

# Gonka's placeholder. An executor who adapts stays below it, so MAE is
# reported and never decides a verdict.
STAGE2_MAE_FRAUD_THRESHOLD = 0.25
MISSING_DISTANCE = 10.0

Logprobs = Mapping[str, str | float]


class Verdict(StrEnum):
    HONEST = "honest"
    FRAUD = "fraud"
    INCONCLUSIVE = "inconclusive"


class ReportedToken(Protocol):
    @property
    def token(self) -> str: ...

    @property
    def logprobs(self) -> Logprobs | None: ...


@dataclass(frozen=True)
class ReplayResult:
    verdict: Verdict
    fraud_position: int = -1
    n_honest: int = 0
    n_inconclusive: int = 0
    reason: str | None = None
    """A sentence on the fraud, or else on the first inconclusive position."""
    expected_token: str | None = None
    """What the contract drew at the fraud position, or in `verify_position`."""


def verify_position(
    logprobs: Logprobs | None,
    seed_str: str,
    temperature: str,
    top_p: str | None,
    top_k: int | None,
    min_p: str | None,
    reported_token: str,
    *,
    contract_version: str = CONTRACT_1_0,
    seed_domain: str = SEED_DOMAIN,
    greedy: bool = False,
) -> ReplayResult:
    """Replay one draw. Whatever cannot be replayed is inconclusive."""
    rule = DrawRule(temperature, top_p, top_k, min_p).replayed_under(contract_version)
    try:
        _check_replayable(contract_version, seed_domain, greedy)
        if not logprobs:
            raise ValueError("the position has no logprobs")
        _check_ids(logprobs, reported_token, contract_version)
        expected = decimal_sample_from_logprobs(
            logprobs,
            Sha256CounterRNG.from_seed_string(seed_str),
            rule.temperature,
            rule.top_p,
            rule.top_k,
            rule.min_p,
        )
    except Exception as error:
        return ReplayResult(Verdict.INCONCLUSIVE, n_inconclusive=1, reason=str(error))

    if expected == (reported_token if reported_token in logprobs else TAIL):
        return ReplayResult(Verdict.HONEST, n_honest=1, expected_token=expected)
    return ReplayResult(
        Verdict.FRAUD,
        fraud_position=0,
        reason=f"the draw gives {expected}, but {reported_token} was reported",
        expected_token=expected,
    )


def verify_sequence(
    tokens: Iterable[ReportedToken],
    base_seed_str: str,
    temperature: str,
    top_p: str | None,
    top_k: int | None,
    min_p: str | None,
    *,
    contract_version: str = CONTRACT_1_0,
    seed_domain: str = SEED_DOMAIN,
    greedy: bool = False,
) -> ReplayResult:
    """Replay an answer by Gonka's rule: with no fraud, one honest position is enough.

    A caller who wants every position covered also checks `n_inconclusive`.
    """
    try:
        _check_replayable(contract_version, seed_domain, greedy)
        if contract_version == CONTRACT_1_0 and not has_bounded_support(top_k, min_p):
            raise ValueError("contract 1.0.0 needs top_k or min_p to bound the list")
    except Exception as error:
        return ReplayResult(Verdict.INCONCLUSIVE, reason=str(error))

    n_honest = n_inconclusive = 0
    reason = None
    for position, reported in enumerate(tokens):
        result = verify_position(
            reported.logprobs,
            position_seed(base_seed_str, position),
            temperature,
            top_p,
            top_k,
            min_p,
            reported.token,
            contract_version=contract_version,
        )
        if result.verdict is Verdict.FRAUD:
            return ReplayResult(
                Verdict.FRAUD,
                position,
                n_honest,
                n_inconclusive,
                f"position {position}: {result.reason}",
                result.expected_token,
            )
        n_honest += result.n_honest
        n_inconclusive += result.n_inconclusive
        if result.reason and not reason:
            reason = f"position {position}: {result.reason}"

    if n_honest:
        return ReplayResult(Verdict.HONEST, -1, n_honest, n_inconclusive, reason)
    reason = reason or "there are no positions"
    return ReplayResult(Verdict.INCONCLUSIVE, -1, 0, n_inconclusive, reason)


def has_bounded_support(top_k: int | None, min_p: str | None) -> bool:
    if top_k is not None and top_k > 0:
        return True
    return min_p is not None and parse_decimal(min_p, "min_p") > 0


def mae_distance(
    executor: Sequence[Mapping[str, float] | None],
    validator: Sequence[Mapping[str, float] | None],
) -> float:
    """The mean, over positions, of the mean absolute logprob difference."""
    if len(executor) != len(validator):
        return MISSING_DISTANCE
    # Plain loops: `sum` compensates from Python 3.12 on, and would differ from Go.
    total, count = 0.0, 0
    for claimed, own in zip(executor, validator, strict=True):
        if not claimed:
            continue
        distance = 0.0
        for token in sorted(claimed):
            if own and token in own:
                distance += abs(float(claimed[token]) - float(own[token]))
            else:
                distance += MISSING_DISTANCE
        total += distance / len(claimed)
        count += 1
    return total / count if count else 0.0


def _check_replayable(contract_version: str, seed_domain: str, greedy: bool) -> None:
    if contract_version not in CONTRACT_VERSIONS:
        raise ValueError("the contract version is unknown")
    if seed_domain != SEED_DOMAIN:
        raise ValueError("the seed domain is unknown")
    if greedy:
        raise ValueError("a greedy answer has no draw to replay")


def _check_ids(logprobs: Logprobs, reported_token: str, contract_version: str) -> None:
    has_tail = contract_version == CONTRACT_1_1
    if not all(is_token_id(key) or (has_tail and key == TAIL) for key in logprobs):
        raise ValueError("a listed token is not a token id")
    if not is_token_id(reported_token):
        raise ValueError("the reported token is not a token id")
