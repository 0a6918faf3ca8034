# SPDX-License-Identifier: Apache-2.0
"""Stage 1 replay and Gonka's MAE distance. Needs no model and no engine."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from vllm.v1.sample.deterministic_utils import (
    CONTRACT_1_0,
    SEED_DOMAIN,
    TAIL,
    Contract,
    DrawRule,
    Sha256CounterRNG,
    decimal_sample_from_logprobs,
    get_contract,
    is_token_id,
    parse_decimal,
    position_seed,
)
from vllm.v1.sample.exact_draw import draw_tokens
from vllm_verify.verdicts import Verdict

# Gonka's placeholder. An executor who adapts stays below it, so MAE is
# reported and never decides a verdict.
STAGE2_MAE_FRAUD_THRESHOLD = 0.25
MISSING_DISTANCE = 10.0

# Small enough to stay in the cache, and to hold the GIL for about a millisecond.
_BATCH_SIZE = 256

Logprobs = Mapping[str, str | float]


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
    try:
        contract = _replayable_contract(contract_version, seed_domain, greedy)
        rule = contract.replay_rule(DrawRule(temperature, top_p, top_k, min_p))
        if not logprobs:
            raise ValueError("the position has no logprobs")
        _check_ids(logprobs, reported_token, contract)
        rng = Sha256CounterRNG.from_seed_string(seed_str)
        expected = decimal_sample_from_logprobs(logprobs, rng, **vars(rule))
    except Exception as error:
        return ReplayResult(Verdict.INCONCLUSIVE, n_inconclusive=1, reason=str(error))

    if expected == _entry_of(reported_token, logprobs):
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
    native: bool = True,
    confirmed: Iterable[bool] | None = None,
) -> ReplayResult:
    """Replay an answer by Gonka's rule: with no fraud, one honest position is enough.

    A caller who wants every position covered also checks `n_inconclusive`.

    The native core, where it is built, only ever confirms a position. `decimal`
    replays all others, so every fraud is its verdict. With `native=False` it
    replays them all, with the same result. A caller that has asked the core itself
    passes `confirmed`, with a flag for each token.
    """
    try:
        contract = _replayable_contract(contract_version, seed_domain, greedy)
        if contract.needs_bounded_support and not has_bounded_support(top_k, min_p):
            raise ValueError(
                f"contract {contract.version} needs top_k or min_p to bound the list"
            )
    except Exception as error:
        return ReplayResult(Verdict.INCONCLUSIVE, reason=str(error))

    n_honest = n_inconclusive = 0
    reason = None
    rule = contract.replay_rule(DrawRule(temperature, top_p, top_k, min_p))
    if not isinstance(tokens, Sequence):
        tokens = list(tokens)
    if not native:
        confirmed = [False] * len(tokens)
    elif confirmed is None:
        confirmed = _confirm_natively(tokens, base_seed_str, rule, contract.has_tail)
    for position, is_confirmed in enumerate(confirmed):
        if is_confirmed:
            n_honest += 1
            continue
        reported = tokens[position]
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


def _confirm_natively(
    tokens: Iterable[ReportedToken], base_seed: str, rule: DrawRule, has_tail: bool
) -> Iterator[bool]:
    remaining, first = iter(tokens), 0
    while batch := list(islice(remaining, _BATCH_SIZE)):
        lists = [reported.logprobs for reported in batch]
        drawn = draw_tokens(lists, rule, base_seed, first, has_tail)
        for reported, logprobs, expected in zip(batch, lists, drawn, strict=True):
            if logprobs is None or expected is None or not is_token_id(reported.token):
                yield False
            else:
                yield expected == _entry_of(reported.token, logprobs)
        first += len(batch)


def _entry_of(token: str, logprobs: Logprobs) -> str:
    return token if token in logprobs else TAIL


def _replayable_contract(version: str, seed_domain: str, greedy: bool) -> Contract:
    contract = get_contract(version)
    if seed_domain != SEED_DOMAIN:
        raise ValueError("the seed domain is unknown")
    if greedy:
        raise ValueError("a greedy answer has no draw to replay")
    return contract


def _check_ids(logprobs: Logprobs, reported_token: str, contract: Contract) -> None:
    if not all(map(contract.is_key, logprobs)):
        raise ValueError("a listed token is not a token id")
    if not is_token_id(reported_token):
        raise ValueError("the reported token is not a token id")
