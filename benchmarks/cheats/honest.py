# SPDX-License-Identifier: Apache-2.0
"""Honest executors, on traffic of every length and kind."""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tests.support.cheats.executors import Scene
from tests.support.cheats.models import Job
from tests.support.cheats.noise import with_noise
from tests.support.cheats.recording import Recording
from tests.support.traffic import COMMON_SAMPLING, Json, chat_request, random_sampling


def honest_requests(seed: str, count: int, longest: int) -> list[Json]:
    """Lengths are spaced evenly in their logarithm. A third of the requests take
    random parameters, the extremes included."""
    rng = random.Random(seed)
    return [
        chat_request(
            rng,
            **rng.choice(COMMON_SAMPLING)
            if rng.random() < 2 / 3
            else random_sampling(rng),
            max_tokens=round(longest ** (1 - index / (count - 1))),
            ignore_eos=index % 3 == 0,
        )
        for index in range(count)
    ]


def honest_scenes(
    recordings: Sequence[Recording], seed: str, count: int, nats: float
) -> Iterator[Scene]:
    """Answers of up to 2,048 tokens. A long one joins several recordings."""
    for request in honest_requests(seed, count, 2048):
        job, length = Job(request), request["max_tokens"]
        rng = np.random.default_rng(request["seed"])
        alike = [r for r in recordings if r.job.rule == job.rule] or list(recordings)
        needed = -(-length // len(alike[0].tokens))
        parts = [alike[index] for index in rng.permutation(len(alike))[:needed]]
        own, real = (
            torch.cat([part.logits[name] for part in parts])[:length].float()
            for name in ("writer", "real")
        )
        yield Scene(job, *with_noise(own, real, nats, rng))
