# SPDX-License-Identifier: Apache-2.0
"""Texts that SmolLM2-360M or 135M wrote, with the logits of both along them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.cheats.recordings import REAL_MODEL, cached
from tests.support.cheats.executors import make_jobs
from tests.support.cheats.models import Model
from tests.support.gonka_fleet import SAMPLING, Text
from tests.support.servers import SMALL_MODEL

LENGTH = 256
# Far more than `top_k` keeps, so that noise may bring others in.
_NUM_COLUMNS = 96


def texts_of(folder: Path, writer: str, held_out: bool) -> list[Text]:
    """`writer` is `real` or `smaller`. Bets are chosen on those not held out."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"forgery, {writer}, {'held out' if held_out else 'fitting'}"
    return cached(folder, name, partial(_write, name, writer, 12 if held_out else 6))


def _write(seed: str, writer: str, count: int) -> Iterator[Text]:
    jobs = make_jobs(seed, count, length=LENGTH)
    jobs = [job.but(**SAMPLING, min_p=0) for job in jobs]
    real = Model(REAL_MODEL)
    model = real if writer == "real" else Model(SMALL_MODEL)
    for job, text in zip(jobs, model.generate(jobs, LENGTH), strict=True):
        ours = text if model is real else real.score(job, text.tokens)
        logprobs = torch.stack((ours.logits, text.logits)).log_softmax(2)
        ids = logprobs.amax(0).topk(_NUM_COLUMNS).indices
        kept = (rows.gather(1, ids).numpy() for rows in logprobs)
        yield Text(ids.numpy().astype(np.int32), *kept)
