# SPDX-License-Identifier: Apache-2.0
"""Ways to make any text pass Stage 1, given the real model's logits for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from tests.support.cheats.models import Job, Text, tokenizer
from tests.support.documents import build_response
from tests.support.native_weights import logprobs_to_weights
from tests.support.traffic import Json
from vllm.v1.sample.deterministic_utils import (
    TAIL,
    Sha256CounterRNG,
    choose_contract,
    position_seed,
    sample_categorical_weights,
)
from vllm.validation.wire.positions import Position

Listing = dict[str, float]

_DISGUISE_TRIES = 12


@dataclass(frozen=True)
class Target:
    """A position at which the executor wants `token`, and its real logprob."""

    job: Job
    index: int
    token: str
    logprob: float

    @property
    def temperature(self) -> float:
        return float(self.job.rule.for_scoring().temperature)

    def winner(self, listing: Listing) -> str:
        rule = self.job.rule
        if rule.greedy:
            return max(listing, key=listing.__getitem__)
        rule = choose_contract(rule).replay_rule(rule)
        weights = logprobs_to_weights(
            _decimals(listing), rule.temperature, rule.top_p, rule.top_k, rule.min_p
        )
        seed = position_seed(self.job.base_seed, self.index)
        rng = Sha256CounterRNG.from_seed_string(seed)
        return list(weights)[sample_categorical_weights(list(weights.values()), rng)]

    def wins(self, listing: Listing) -> bool:
        return self.winner(listing) == (self.token if self.token in listing else TAIL)


Forgery = Callable[[Listing, Target], Listing]


def edit_one(listing: Listing, target: Target) -> Listing:
    """Raise the wanted token's logprob, only as far as needed."""
    step = 0.02 * target.temperature
    while not target.wins(listing):
        listing = {**listing, target.token: target.logprob + step}
        step *= 1.3
    return listing


def drop_blockers(listing: Listing, target: Target) -> Listing:
    """Report only real logprobs, but leave out each token that would win instead."""
    if not target.wins(listing):
        listing = {**listing, target.token: target.logprob}
    while not target.wins(listing):
        del listing[target.winner(listing)]
    return listing


def list_one(listing: Listing, target: Target) -> Listing:
    return {target.token: target.logprob}


def move_into_tail(listing: Listing, target: Target) -> Listing:
    """Grow the tail, truthfully, until the draw lands there. Contract 1.1.0 only."""
    listing = dict(listing)
    for key in sorted(listing, key=lambda k: (k != target.token, listing[k])):
        if key != TAIL and not target.wins(listing):
            values = np.array((listing.pop(key), listing.get(TAIL, -math.inf)))
            listing[TAIL] = target.temperature * np.logaddexp.reduce(
                values / target.temperature
            )
    return edit_one(listing, target)  # For a token that the filters exclude.


def forge(job: Job, text: Text, forgery: Forgery) -> list[Position]:
    logprobs = text.logits.log_softmax(1)[range(len(text.tokens)), text.tokens]
    positions = []
    for index, honest in enumerate(job.draw(text.logits)):
        target = Target(job, index, str(text.tokens[index]), float(logprobs[index]))
        listing = {key: float(value) for key, value in honest.logprobs.items()}
        positions.append(Position(target.token, _decimals(forgery(listing, target))))
    return positions


def disguise(job: Job, text: Text, nats: float) -> list[Position]:
    """Report the real logits with noise: the least of several tries that draws the
    wanted token. So every logprob is a little off, as an honest node's are."""
    generator = torch.Generator().manual_seed(0)
    positions = forge(job, text, edit_one)
    left = list(range(len(positions)))
    for size in nats * np.geomspace(0.5, 3, _DISGUISE_TRIES):
        noise = torch.randn(len(left), text.logits.shape[1], generator=generator)
        tries = job.draw(text.logits[left] + noise * size / math.sqrt(2), left)
        for index, tried in zip(list(left), tries, strict=True):
            if tried.token == positions[index].token:
                positions[index] = tried
                left.remove(index)
        if not left:
            break
    return positions


def as_response(job: Job, positions: list[Position]) -> Json:
    """A response that is consistent in every way that needs no model."""
    tokens = [int(position.token) for position in positions]
    stopped = tokens[-1] == tokenizer().eos_token_id and not job.request["ignore_eos"]
    return build_response(
        job.request,
        [position._asdict() for position in positions],
        tokenizer().decode(tokens, skip_special_tokens=True),
        "stop" if stopped else "length",
        job.prompt,
        model=job.model,
    )


def _decimals(listing: Listing) -> dict[str, str]:
    return {key: f"{value:.6f}" for key, value in listing.items()}
