# SPDX-License-Identifier: Apache-2.0
"""The two policies that need no file, and reading any other.

docs/design/statistics.md says what the two rest on.
"""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from vllm_verify.policies.noise import Noise, Spikes, Stretches, Strict
from vllm_verify.policies.policy import NoiseBet, Policy

DEFAULT = Policy(
    name="default",
    precision_bits=16,
    noise=Noise(
        nats=0.13,
        spikes=Spikes(share=0.02, factor=2),
        stretches=Stretches(share=0.01, factor=1.5, length=32),
    ),
    bets=(
        NoiseBet(on="draws", factor=4, pull=0.3),
        NoiseBet(on="draws", factor=6),
        NoiseBet(on="tail", factor=12),
        NoiseBet(on="logprobs", factor=10),
    ),
)

# No bet on logprobs: at this noise it would add little, and a cheat can copy them.
PRODUCTION = Policy(
    name="production",
    precision_bits=8,
    noise=Noise(
        nats=1.08,
        spikes=Spikes(share=0.02, factor=2),
        stretches=Stretches(share=0.02, factor=1.3, length=32),
    ),
    bets=(
        NoiseBet(on="draws", factor=1.65),
        NoiseBet(on="draws", factor=2.5, pull=0.8),
        NoiseBet(on="tail", factor=4),
    ),
)

BUILT_IN = {policy.name: policy for policy in (DEFAULT, PRODUCTION)}


def load_policy(name_or_path: str) -> Policy:
    if name_or_path in BUILT_IN:
        return BUILT_IN[name_or_path]
    try:
        data = Path(name_or_path).read_bytes()
        return parse_policy(data.decode(json.detect_encoding(data)))
    except ValidationError as error:
        problem = problem_in(error)
    except UnicodeError:
        problem = "It is not text."
    except OSError as error:
        problem = f"{error.strerror}. The built-in ones are {' and '.join(BUILT_IN)}."
    raise ValueError(f"Cannot use the policy file {name_or_path}: {problem}")


def problem_in(error: ValidationError, *outer: str) -> str:
    """The first, as a sentence that names its field."""
    problem = error.errors()[0]
    path = ".".join(map(str, (*outer, *problem["loc"])))
    return f"`{path}`: {problem['msg']}." if path else f"{problem['msg']}."


def parse_policy(text: str | bytes) -> Policy:
    """From JSON of either format, or raise ValidationError."""
    if _Format.model_validate_json(text).format == 1:
        return _Format1.model_validate_json(text).migrated()
    return Policy.model_validate_json(text)


def widened(policy: Policy) -> Policy:
    """For an executor that says it is quantised, if `policy` allows for none. That
    could explain production's noise, but no more."""
    if policy.noise.rms < PRODUCTION.noise.rms:
        bound = {"false_fraud_bound": policy.false_fraud_bound}
        return PRODUCTION.model_copy(update=bound)
    return policy


class _Format(BaseModel):
    format: Literal[1, 2] = 1


class _Format1(_Format, Strict):
    """Its bets were on the means of scores, from which no noise follows."""

    name: str
    false_fraud_bound: float = PRODUCTION.false_fraud_bound
    suspect_odds: float = PRODUCTION.suspect_odds
    bets: list[dict[str, Any]] = Field(min_length=1)

    def migrated(self) -> Policy:
        """To convict nobody whom it cleared, it gets the widest honest noise that is
        known. Like format 1, it allows any precision."""
        kept = self.model_dump(exclude={"format", "bets"})
        return Policy(
            **kept, precision_bits=1, noise=PRODUCTION.noise, bets=PRODUCTION.bets
        )
