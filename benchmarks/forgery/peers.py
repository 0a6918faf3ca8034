# SPDX-License-Identifier: Apache-2.0
"""Gonka's two checks, written from the rules in its source. Each judges one answer."""

import math
from typing import Any

import numpy as np

from tests.support.gonka_fleet import A100_THREADS
from vllm_verify.cli.similarity import recorded_similarity
from vllm_verify.samplers import v1_cuda
from vllm_verify.wire.recorded_logprobs import read_recorded_logprobs
from vllm_verify.wire.request import read_job

# The share that it allows off the winner for DeepSeek and MiniMax, and its quantile.
_TAPE_SHARE, _TAPE_Z = 0.08, 2.576
_LEAST_SIMILARITY = 0.9


def off_the_winner(record: dict[str, Any]) -> np.ndarray:
    """[n] Whether the seed draws another token from the replay's list. The tape is
    given the executor's card, which a real validator would have to assume."""
    job = read_job(record)
    replay = read_recorded_logprobs(job, job.reference)
    ids, logprobs, _ = replay.table
    steps = np.arange(len(ids))[:, None]
    noise = v1_cuda.noise(job.request.seed, steps, ids, A100_THREADS, stride=1)
    return ids[steps[:, 0], (logprobs + noise).argmax(1)] != replay.tokens


def fails_the_tape(is_off: np.ndarray) -> bool:
    expected = _TAPE_SHARE * len(is_off)
    spread = math.sqrt(expected * (1 - _TAPE_SHARE))
    return bool(is_off.sum() > expected + _TAPE_Z * spread + 0.5)


def fails_the_similarity(record: dict[str, Any]) -> bool:
    return recorded_similarity(read_job(record)) <= _LEAST_SIMILARITY
