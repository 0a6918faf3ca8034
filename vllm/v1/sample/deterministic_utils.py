# SPDX-License-Identifier: Apache-2.0
"""The sampling contract: its versions, generator, seeds and the decimal pipeline.

This file is the specification that faster code is tested against, so it stays
plain and needs only the standard library. See docs/reference/contract.md.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import (
    ROUND_HALF_EVEN,
    Context,
    Decimal,
    DivisionByZero,
    InvalidOperation,
    Overflow,
    localcontext,
)

CONTRACT_1_0 = "1.0.0"
CONTRACT_1_1 = "1.1.0"
SEED_DOMAIN = "gonka-deterministic-sampling-v1"
WEIGHT_SCALE = 65536
MAX_ENTRIES = 256
TAIL = "tail"

# What our executor lists. Replay accepts any list.
MAX_LISTED = 64
LISTED_MASS = 0.99
NUM_GREEDY_LISTED = 5

_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_MAX_DECIMAL_LENGTH = 32
_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,9}")
_INFERENCE_ID = re.compile(r"[\x21-\x7e]{1,256}")

# Every field is given, because Context() fills gaps from a mutable default.
_CONTEXT = Context(
    prec=10,
    rounding=ROUND_HALF_EVEN,
    Emin=-999999,
    Emax=999999,
    capitals=1,
    clamp=0,
    flags=[],
    traps=[InvalidOperation, DivisionByZero, Overflow],
)


@dataclass(frozen=True)
class DrawRule:
    """Temperature and filters as contract decimals. A filter that is off is None."""

    temperature: str
    top_p: str | None = None
    top_k: int | None = None
    min_p: str | None = None

    @classmethod
    def from_floats(
        cls, temperature: float, top_p: float = 1.0, top_k: int = 0, min_p: float = 0.0
    ) -> "DrawRule":
        if temperature == 0:
            return cls("0")
        return cls(
            repr(float(temperature)),
            repr(float(top_p)) if top_p != 1 else None,
            top_k if top_k > 0 else None,
            repr(float(min_p)) if min_p != 0 else None,
        )

    @property
    def greedy(self) -> bool:
        return self.temperature == "0"

    def for_scoring(self) -> "DrawRule":
        """Stage 2 reads a greedy list as the top few tokens at temperature 1."""
        return DrawRule("1.0", top_k=NUM_GREEDY_LISTED) if self.greedy else self


@dataclass(frozen=True)
class Contract:
    """One version's rules. No other module compares a version: it asks one of these."""

    version: str
    has_tail: bool
    """One entry, `tail`, may stand for all the kept tokens that are not listed."""
    is_prefiltered: bool
    """The executor applies the filters before it lists, so the replay does not."""

    @property
    def needs_bounded_support(self) -> bool:
        """With no tail, only `top_k` or `min_p` lets a list hold every kept token."""
        return not self.has_tail

    def is_key(self, key: object) -> bool:
        """Whether a position's `logprobs` may have this key."""
        return is_token_id(key) or (self.has_tail and key == TAIL)

    def replay_rule(self, rule: DrawRule) -> DrawRule:
        """What is left of the request's rule to apply to a reported list."""
        return DrawRule(rule.temperature) if self.is_prefiltered else rule

    def can_list(self, rule: DrawRule) -> bool:
        """Whether our executor's lists are long enough for the rule."""
        fits = rule.top_k is not None and rule.top_k <= MAX_LISTED
        return self.has_tail or rule.greedy or fits


GONKA_CONTRACT = Contract(CONTRACT_1_0, has_tail=False, is_prefiltered=False)
TAIL_CONTRACT = Contract(CONTRACT_1_1, has_tail=True, is_prefiltered=True)
# Oldest first.
CONTRACTS = (GONKA_CONTRACT, TAIL_CONTRACT)


def find_contract(version: object) -> Contract | None:
    return next((c for c in CONTRACTS if c.version == version), None)


def get_contract(version: str) -> Contract:
    if (contract := find_contract(version)) is None:
        raise ValueError("the contract version is unknown")
    return contract


def choose_contract(rule: DrawRule) -> Contract:
    """The executor's choice: the oldest that serves, which most validators know."""
    return next(contract for contract in CONTRACTS if contract.can_list(rule))


class Sha256CounterRNG:
    """Draw n is the first 8 bytes of SHA256(seed || n), all big-endian."""

    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self._counter = 0

    @classmethod
    def from_seed_string(cls, seed: str) -> "Sha256CounterRNG":
        return cls(seed.encode())

    def next_u64(self) -> int:
        block = hashlib.sha256(self._seed + self._counter.to_bytes(8, "big")).digest()
        self._counter += 1
        return int.from_bytes(block[:8], "big")

    def next_unit(self) -> float:
        """A number in [0, 1): the draw that picks a token inside the tail."""
        return (self.next_u64() >> 11) / 2**53


def iter_u64(seed: str, count: int) -> list[int]:
    rng = Sha256CounterRNG.from_seed_string(seed)
    return [rng.next_u64() for _ in range(count)]


def uint64_below(rng: Sha256CounterRNG, n: int) -> int:
    if not 0 < n <= 2**64:
        raise ValueError(f"n must be between 1 and 2^64, got {n}")
    limit = 2**64 - 2**64 % n
    while (draw := rng.next_u64()) >= limit:
        pass
    return draw % n


def sample_categorical_weights(weights: Sequence[int], rng: Sha256CounterRNG) -> int:
    """Return the first index whose cumulative weight exceeds the draw."""
    if not any(weights) or min(weights) < 0:
        raise ValueError("weights must be non-negative, with a positive sum")
    remaining = uint64_below(rng, sum(weights))
    index = 0
    while remaining >= weights[index]:
        remaining -= weights[index]
        index += 1
    return index


def derive_chain_bound_seed(user_seed: int, inference_id: str) -> str:
    if type(user_seed) is not int or not -(2**63) <= user_seed < 2**63:
        raise ValueError("seed must be a signed 64-bit integer")
    if not isinstance(inference_id, str) or not _INFERENCE_ID.fullmatch(inference_id):
        raise ValueError(
            "inference_id must be 1 to 256 printable ASCII characters, with no spaces"
        )
    lines = (
        SEED_DOMAIN,
        f"user_seed_len={len(str(user_seed))}",
        str(user_seed),
        f"inference_id_len={len(inference_id)}",
        inference_id,
    )
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def position_seed(base_seed: str, position: int) -> str:
    return f"{base_seed}|{position}"


def is_token_id(text: object) -> bool:
    return isinstance(text, str) and _TOKEN_ID.fullmatch(text) is not None


def is_decimal(text: object) -> bool:
    return (
        isinstance(text, str)
        and len(text) <= _MAX_DECIMAL_LENGTH
        and _DECIMAL.fullmatch(text) is not None
    )


def decimal_text(value: str | float) -> str:
    """A float becomes a string through `repr`, once."""
    if isinstance(value, float):
        return repr(float(value))
    return repr(value) if type(value) is int else value  # type: ignore[return-value]


def parse_decimal(value: str | float, name: str) -> Decimal:
    text = decimal_text(value)
    if not is_decimal(text):
        raise ValueError(f"{name} is not a well-formed decimal")
    return Decimal(text)


def _parse_logprob(value: str | float) -> Decimal:
    if decimal_text(value) == "-inf":
        return Decimal("-Infinity")
    return parse_decimal(value, "a logprob")


def logprobs_to_weights(
    logprobs: Mapping[str, str | float],
    temperature: str,
    top_p: str | None = None,
    top_k: int | None = None,
    min_p: str | None = None,
) -> dict[str, int]:
    """Return the kept tokens, in order, with weights that sum to WEIGHT_SCALE."""
    if not 0 < len(logprobs) <= MAX_ENTRIES:
        raise ValueError(f"a position must have 1 to {MAX_ENTRIES} entries")
    divisor = parse_decimal(temperature, "temperature")
    if divisor <= 0:
        raise ValueError("temperature must be above 0")

    with localcontext(_CONTEXT):
        tokens = sorted(logprobs)
        scaled = {t: _parse_logprob(logprobs[t]) / divisor for t in tokens}
        highest = max(scaled.values())
        if highest.is_infinite():
            raise ValueError("every logprob is -inf")
        exps = {t: (scaled[t] - highest).exp() for t in tokens}
        total = sum(exps.values())
        probs = {t: exps[t] / total for t in tokens}

        # The sort is stable, so ties stay in order.
        kept = sorted(tokens, key=probs.__getitem__, reverse=True)
        if top_k is not None and top_k > 0:
            kept = kept[:top_k]
        if top_p is not None:
            target, mass = parse_decimal(top_p, "top_p"), Decimal(0)
            for count, token in enumerate(kept, 1):
                mass += probs[token]
                if mass >= target:
                    kept = kept[:count]
                    break
        if min_p is not None:
            floor = probs[kept[0]] * parse_decimal(min_p, "min_p")
            kept = [t for t in kept if probs[t] >= floor] or kept[:1]

        kept.sort()
        kept_mass = sum(probs[t] for t in kept)
        weights = {t: round(probs[t] / kept_mass * WEIGHT_SCALE) for t in kept}

    heaviest = max(weights, key=lambda t: (weights[t], t))
    weights[heaviest] += WEIGHT_SCALE - sum(weights.values())
    return weights


def decimal_sample_from_logprobs(
    logprobs: Mapping[str, str | float],
    rng: Sha256CounterRNG,
    temperature: str,
    top_p: str | None = None,
    top_k: int | None = None,
    min_p: str | None = None,
) -> str:
    weights = logprobs_to_weights(logprobs, temperature, top_p, top_k, min_p)
    return list(weights)[sample_categorical_weights(list(weights.values()), rng)]
