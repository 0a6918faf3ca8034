# SPDX-License-Identifier: Apache-2.0
"""Stored pairs as a fleet of Gonka's nodes would give them, from logits and noise.

An executor draws again along a fixed text. So a position has a real context, but its
new token does not change the next position.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from tests.support.cheats.noise import with_noise
from tests.support.gonka_node import enforcing
from vllm_verify.samplers import noises, v1_cuda

# Those of the real answers in tests/verify/fixtures, but for the penalty.
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95}
VOCABULARY, PROMPT_LENGTH, A100_THREADS = 200_064, 30, 221_184
_LISTED = 5


class Text(NamedTuple):
    ids: np.ndarray
    real: np.ndarray
    writer: np.ndarray
    """[n, columns] each. The logprobs of the real model, and of the executor's."""


def made_up_text(rng, length=256, columns=48):
    """As predictable as a chat answer, and with ids that are mostly low."""
    edges = np.geomspace(50, VOCABULARY, columns + 1).astype(int)
    ids = rng.integers(edges[:-1], edges[1:], (length, columns))
    steepness = rng.lognormal(0.8, 0.5, (length, 1))
    logits = rng.normal(0, 0.5, ids.shape) - steepness * np.log1p(np.arange(columns))
    return Text(rng.permuted(ids, axis=1), logits, logits)


def processed(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    order = np.argsort(-logits, 1)
    ranked = np.take_along_axis(logits, order, 1) / temperature
    ranked[ranked < ranked[:, :1] + np.log(min_p or 1e-300)] = -np.inf
    ranked[:, top_k or ranked.shape[1] :] = -np.inf
    shares = np.exp(_normalised(ranked))
    ranked[shares.cumsum(1) - shares >= (top_p if top_p < 1 else 2)] = -np.inf
    return np.take_along_axis(_normalised(ranked), order.argsort(1), 1)


def _normalised(logits):
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def stored(ids, logprobs, columns):
    """vLLM lists the token first. Cut entries tie, and are the lowest ids here."""
    rows = np.arange(len(ids))[:, None]
    keys = -logprobs.copy()
    keys[rows[:, 0], columns] = -np.inf
    top = np.argsort(keys, 1)[:, :_LISTED]
    values = logprobs[rows, top].astype(np.float32).clip(min=-9999)
    is_filler = (values == -9999) & (top != columns[:, None])
    names = np.where(is_filler, is_filler.cumsum(1) - 1, ids[rows, top]).astype(str)
    content = [
        {
            "token": tokens[0],
            "top_logprobs": [
                {"token": token, "logprob": value}
                for token, value in zip(tokens, listed, strict=True)
            ],
        }
        for tokens, listed in zip(names.tolist(), values.tolist(), strict=True)
    ]
    return completion(content, PROMPT_LENGTH)


def completion(content, prompt_length):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "word " * len(content)},
        "logprobs": {"content": content},
        "finish_reason": "length",
    }
    usage = {"prompt_tokens": prompt_length, "completion_tokens": len(content)}
    usage["total_tokens"] = prompt_length + len(content)
    return {"object": "chat.completion", "choices": [choice], "usage": usage}


def replay_alone(record):
    """What passes between a validator and its ML node."""
    positions = record["response"]["choices"][0]["logprobs"]["content"]
    request = enforcing(record["request"], positions)
    return {"request": request, "response": record["reference"]}


def without(record, *names):
    request = {k: v for k, v in record["request"].items() if k not in names}
    return record | {"request": request}


@dataclass(frozen=True)
class Node:
    """It draws from a text's `writer`, and reports the real model's logprobs."""

    nats: float
    follows_seed: bool = True
    sampling: dict = field(default_factory=SAMPLING.copy)
    mode: str = "processed_logprobs"
    sampler: str = "v1-cuda"
    threads: int = A100_THREADS
    forges: bool = True
    """Or else it reports the logprobs of what it runs."""

    def pair(self, text, rng):
        """One record, with the replay of a validator whose noise is its own."""
        real = torch.from_numpy(text.real)
        theirs, ours = (x.numpy() for x in with_noise(real, real, self.nats, rng))
        seed = int(rng.integers(2**31))
        own = theirs + (text.writer - text.real)
        drawn = processed(own, **self.sampling)
        columns = (drawn + self._noise(seed + (not self.follows_seed), text)).argmax(1)
        shaping = self.sampling if self.mode == "processed_logprobs" else {}
        response, reference = (
            stored(text.ids, processed(logits, **shaping), columns)
            for logits in (theirs if self.forges else own, ours)
        )
        request = {
            "messages": [{"role": "user", "content": "Write."}],
            **{"seed": seed, "max_tokens": len(columns), **self.sampling},
            **{"logprobs": True, "top_logprobs": _LISTED, "logprobs_mode": self.mode},
        }
        return {"request": request, "response": response, "reference": reference}

    def _noise(self, seed, text):
        if self.sampler != "v1-cuda":
            return noises(self.sampler, seed, PROMPT_LENGTH, text.ids, VOCABULARY)[0]
        steps = np.arange(len(text.ids))[:, None]
        stride = v1_cuda.stride_of(VOCABULARY, self.threads)
        return v1_cuda.noise(seed, steps, text.ids, self.threads, stride)
