# SPDX-License-Identifier: Apache-2.0
"""Gonka's two checks, written from the rules in its source. Each judges one answer."""

from typing import Any

import numpy as np

from benchmarks.scoreboard.peers import LEAST_SIMILARITY
from tests.support.gonka_fleet import A100_THREADS
from vllm_verify.cli.similarity import recorded_similarity
from vllm_verify.samplers import v1_cuda
from vllm_verify.wire.recorded_logprobs import read_recorded_logprobs
from vllm_verify.wire.request import read_job


def off_the_winner(record: dict[str, Any]) -> np.ndarray:
    """[n] Whether the seed draws another token from the replay's list. The tape is
    given the executor's card, which a real validator would have to assume."""
    job = read_job(record)
    replay = read_recorded_logprobs(job, job.reference)
    ids, logprobs, _ = replay.table
    steps = np.arange(len(ids))[:, None]
    noise = v1_cuda.noise(job.request.seed, steps, ids, A100_THREADS, stride=1)
    return ids[steps[:, 0], (logprobs + noise).argmax(1)] != replay.tokens


def fails_the_similarity(record: dict[str, Any]) -> bool:
    return recorded_similarity(read_job(record)) <= LEAST_SIMILARITY
