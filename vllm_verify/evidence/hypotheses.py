# SPDX-License-Identifier: Apache-2.0
"""The accounts that a result's `fit` has evidence against."""

from enum import StrEnum

from vllm_verify.samplers import SAMPLERS


class Hypothesis(StrEnum):
    """A sampler's name is one too: the real model, drawn from the seed as asked."""

    GREEDY = "greedy"
    ANY_SAMPLER = "any_sampler"
    """The real model, at the temperature that was asked for or a lower one."""
    ANY_TEMPERATURE = "any_temperature"
    """The same, at any temperature up to 1."""
    NOT_COLDER = "not_colder"
    IGNORES_SEED = "ignores_seed"
    """The tokens have nothing to do with stock vLLM's noise for this seed."""
    LOGPROBS = "logprobs"
    """The reported logprobs are the real model's."""
    END_TOKEN = "end_token"
    """Answers end as often as they should."""

    @staticmethod
    def seeded(sampler: str, temperature: float) -> str:
        return f"{sampler}@{temperature:g}"

    @staticmethod
    def sampler_of(account: str) -> str | None:
        return name if (name := account.partition("@")[0]) in SAMPLERS else None
