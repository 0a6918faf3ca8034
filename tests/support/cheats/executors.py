# SPDX-License-Identifier: Apache-2.0
"""The cheats. Each passes Stage 1, and has the real model's logits to lie with."""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tests.support.cheats.forgeries import (
    Forgery,
    drop_blockers,
    edit_one,
    forge,
    list_one,
    move_into_tail,
)
from tests.support.cheats.models import Job, Model, Text, tokenizer
from tests.support.cheats.trial import Trial
from tests.support.traffic import COMMON_SAMPLING, Json, chat_request
from vllm.v1.sample.deterministic_utils import TAIL
from vllm.validation.contracts import choose_contract
from vllm.validation.distance.policy import DEFAULT_POLICY
from vllm.validation.wire.artifact import Position

LENGTH = 128
_SHORT_STRETCH = 16
_INSERTED_AT = (20, 60, 100)
_REPEATED = " The answer is in the details."


def make_jobs(
    seed: str,
    count: int,
    sampling: Sequence[Json] = COMMON_SAMPLING,
    length: int = LENGTH,
) -> list[Job]:
    rng = random.Random(seed)
    fields = {"max_tokens": length, "ignore_eos": True}
    return [
        Job(chat_request(rng, **fields, **sampling[index % len(sampling)]))
        for index in range(count)
    ]


def _length(jobs: list[Job]) -> int:
    return jobs[0].request["max_tokens"]


def forged(name: str, job: Job, text: Text, forgery: Forgery = edit_one) -> Trial:
    return Trial.measured(name, job, forge(job, text, forgery), text.logits)


def other_model(
    name: str, cheap: Model, real: Model, jobs: list[Job], every_forgery: bool = False
) -> Iterator[Trial]:
    """A cheaper model draws by the contract, then reports in each way it can."""
    for job, own in zip(jobs, cheap.generate(jobs, _length(jobs)), strict=True):
        text = real.score(job, own.tokens)
        yield Trial.measured(name, job, job.draw(own.logits), text.logits)
        trials = [forged(f"{name}, one edited", job, text)]
        if every_forgery:
            trials.append(forged(f"{name}, blockers dropped", job, text, drop_blockers))
            trials.append(forged(f"{name}, one token listed", job, text, list_one))
            if choose_contract(job.rule).has_tail:
                trials.append(
                    forged(f"{name}, moved to tail", job, text, move_into_tail)
                )
            trials.append(_least_suspect(f"{name}, best forgery", trials, text))
        yield from trials


def _least_suspect(name: str, trials: list[Trial], text: Text) -> Trial:
    """Run our scores on every forgery, and send the cheapest at each position."""
    costs = [DEFAULT_POLICY.odds(trial.scores()).sum(axis=0) for trial in trials]
    positions = [trials[t].positions[i] for i, t in enumerate(np.argmin(costs, axis=0))]
    return Trial.measured(name, trials[0].job, positions, text.logits)


def other_inference(real: Model, jobs: list[Job]) -> Iterator[Trial]:
    """Resell the real model's answer to the same prompt under another id."""
    others = [job.but(inference_id="sold-before") for job in jobs]
    for job, text in zip(jobs, real.generate(others, _length(jobs)), strict=True):
        yield forged("another inference", job, text)


def other_temperature(real: Model, jobs: list[Job]) -> Iterator[Trial]:
    cooler = [job.but(temperature=job.request["temperature"] * 0.7) for job in jobs]
    for job, text in zip(jobs, real.generate(cooler, _length(jobs)), strict=True):
        yield forged("0.7 of the temperature", job, text)


def other_prompt(real: Model, jobs: list[Job]) -> Iterator[Trial]:
    others = [
        job.but(messages=other.request["messages"])
        for job, other in zip(jobs, jobs[1:] + jobs[:1], strict=True)
    ]
    for job, own in zip(jobs, real.generate(others, _length(jobs)), strict=True):
        yield forged("another prompt", job, real.score(job, own.tokens))


def chosen_tail(real: Model, jobs: list[Job]) -> Iterator[Trial]:
    """Be honest, except for taking the likeliest unlisted token in the tail."""

    def steer(honest: Position, logits: torch.Tensor, index: int) -> int:
        if honest.token in honest.logprobs:
            return int(honest.token)
        listed = torch.tensor([int(key) for key in honest.logprobs if key != TAIL])
        return int(logits.index_fill(0, listed, -torch.inf).argmax())

    for job, text in zip(jobs, real.generate(jobs, _length(jobs), steer), strict=True):
        yield forged("chosen tail token", job, text)


def inserted_tokens(real: Model, jobs: list[Job]) -> Iterator[Trial]:
    (advert,) = tokenizer().encode(" casino")

    def steer(honest: Position, logits: torch.Tensor, index: int) -> int:
        return advert if index in _INSERTED_AT else int(honest.token)

    for job, text in zip(jobs, real.generate(jobs, _length(jobs), steer), strict=True):
        yield forged("three inserted tokens", job, text)


def honest_then_not(real: Model, cheap: Model, jobs: list[Job]) -> Iterator[Trial]:
    """Spend the trust that an honest beginning earns."""
    kept = LENGTH - _SHORT_STRETCH
    honest = real.generate(jobs, kept)
    beginnings = [text.tokens for text in honest]
    endings = cheap.generate(jobs, _SHORT_STRETCH, beginnings=beginnings)
    for job, text, ending in zip(jobs, honest, endings, strict=True):
        spliced = real.score(job, text.tokens + ending.tokens)
        yield forged(f"smaller model for the last {_SHORT_STRETCH}", job, spliced)
        yield early_end(job, text)


def early_end(job: Job, honest: Text) -> Trial:
    """Stop in the first half, where the real model finds it least unlikely."""
    eos = tokenizer().eos_token_id
    limit = min(len(honest.tokens) // 2, (honest.tokens + [eos]).index(eos))
    last = int(honest.logits[:limit].log_softmax(1)[:, eos].argmax())
    text = Text([*honest.tokens[:last], eos], honest.logits[: last + 1])
    return forged("early end", job.but(ignore_eos=False), text)


def loop(real: Model, jobs: list[Job]) -> Iterator[Trial]:
    """Repeat one sentence. The real model soon predicts it, so the rest of the
    answer is the true draw, and costs no decoding."""
    for job in jobs:
        tokens = (tokenizer().encode(_REPEATED) * LENGTH)[:LENGTH]
        yield forged("one sentence in a loop", job, real.score(job, tokens))
