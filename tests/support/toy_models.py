# SPDX-License-Identifier: Apache-2.0
"""Two models that are random logits, an engine that draws from them, and a reference.

They make thousands of answers in a second, for tests of what follows from many.
"""

import asyncio
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import DEFAULT
from vllm_verify.references import Reference, Rendering
from vllm_verify.result import ValidationResponse
from vllm_verify.samplers import noises
from vllm_verify.scores.gaps import log_sum
from vllm_verify.scores.lists import Lists
from vllm_verify.wire.request import Job

Json = dict[str, Any]
Noise = tuple[float, int]
"""Its size on each logit, and the number of the machine that has it."""
VOCAB_SIZE, END = 300, 0
PROMPT = [END, 1, 2]


def logprobs_of(
    request: Json, count: int, error: float = 0, noise: Noise = (0, 0)
) -> np.ndarray:
    """A position's logits depend on the prompt, and not on the tokens before it."""
    prompt = zlib.crc32(str(request["messages"]).encode())
    rng, errors = (np.random.default_rng((prompt, n)) for n in range(2))
    draws = rng.random((count, VOCAB_SIZE + 1))
    logits = -np.log(draws[:, 1:]) * (1 + 2.5 * draws[:, :1])
    logits[:, END] = -30
    if request.get("ends"):  # At every eighth token, against a token of the prompt.
        logits[7::8, :2] = logits[7::8].max(1, keepdims=True) + np.array([5, 3.5])
    logits += error * errors.standard_normal(logits.shape)
    if noise[0]:
        own = np.random.default_rng((prompt, 2, noise[1]))
        logits += noise[0] * own.standard_normal(logits.shape)
    return logits - log_sum(logits)[:, None]


def filtered(logprobs: np.ndarray, sampling: Json) -> np.ndarray:
    """Tempered and cut, in stock vLLM's order."""
    scaled = logprobs / sampling.get("temperature", 1)
    order = np.argsort(-scaled, 1)
    weights = np.exp(np.take_along_axis(scaled, order, 1) - scaled.max(1)[:, None])
    weights[weights < sampling.get("min_p", 0)] = 0
    weights[:, sampling.get("top_k") or VOCAB_SIZE :] = 0
    weights /= weights.sum(1, keepdims=True)
    is_kept = np.empty(scaled.shape, dtype=bool)
    within = (weights.cumsum(1) - weights < sampling.get("top_p", 2)) & (weights > 0)
    np.put_along_axis(is_kept, order, within, 1)
    scaled = np.where(is_kept, scaled, -np.inf)
    return scaled - log_sum(scaled)[:, None]


def top_of(logprobs: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.argsort(-logprobs, 1)[:, :width]
    return ids, np.take_along_axis(logprobs, ids, 1)


@dataclass
class ToyEngine:
    error: float = 0.02
    """On each logit. 1.2 is a smaller model's."""
    sampler: str | None = "v2"
    """None has random numbers of its own."""
    overrides: Json | None = None
    logprobs: str | None = None
    """`own`, `forged` from the real model, or `rubbish`."""
    noise: Noise = (0, 0)

    def answer(self, request: Json) -> Json:
        sampling = request | (self.overrides or {})
        own = logprobs_of(request, request["max_tokens"], self.error, self.noise)
        tokens = self._draw(own, sampling)
        ends = END in tokens and not sampling.get("ignore_eos")
        tokens = tokens[: tokens.index(END) + 1] if ends else tokens
        choice: Json = {"message": {"content": "x"}, "token_ids": tokens}
        choice["finish_reason"] = "stop" if ends else "length"
        if self.logprobs:
            error = {"own": self.error, "forged": 0, "rubbish": 3}[self.logprobs]
            listed = top_of(logprobs_of(request, len(own), error, self.noise), 5)
            rows = zip(tokens, *listed, strict=False)
            choice["logprobs"] = {"content": [position_of(*row) for row in rows]}
        usage = {"prompt_tokens": len(PROMPT), "completion_tokens": len(tokens)}
        return {"choices": [choice], "usage": usage}

    def _draw(self, own: np.ndarray, sampling: Json) -> list[int]:
        own = own.copy()
        own[: sampling.get("min_tokens", 0), END] = -np.inf
        for token, bias in sampling.get("logit_bias", {}).items():
            own[:, int(token)] += bias
        ids = np.broadcast_to(np.arange(VOCAB_SIZE), own.shape)
        if self.sampler:
            noise = noises(
                self.sampler, sampling["seed"], len(PROMPT), ids, VOCAB_SIZE
            )[0]
        else:
            noise = np.random.default_rng(sampling["seed"]).gumbel(size=own.shape)

        def draw(rows: slice, logprobs: np.ndarray) -> list[int]:
            if sampling.get("temperature") != 0:
                logprobs = filtered(logprobs, sampling) + noise[rows]
            return logprobs.argmax(1).tolist()

        presence, frequency = (
            sampling.get(f"{n}_penalty", 0) for n in ("presence", "frequency")
        )
        if not (presence or frequency):
            return draw(slice(None), own)
        tokens: list[int] = []
        for row in range(len(own)):
            counts = np.bincount(np.array(tokens, dtype=int), minlength=VOCAB_SIZE)
            nats = presence * (counts > 0) + frequency * counts
            tokens += draw(slice(row, row + 1), own[row : row + 1] - nats)
        return tokens


@dataclass(kw_only=True)
class _ToyRendering(Rendering):
    request: Json
    model: "ToyReference"

    async def score(self, tokens: list[int], listed: np.ndarray) -> Lists:
        return Lists.of_raw(*self.model.along(self.request, tokens), VOCAB_SIZE)


@dataclass
class ToyReference(Reference):
    width: int = 20
    error: float = 0
    noise: Noise = (0, 0)

    def along(self, request: Json, tokens: list[int]) -> tuple[np.ndarray, ...]:
        """The top ids, their logprobs, and those of the tokens."""
        count = request["max_tokens"]
        real = logprobs_of(request, count, self.error, self.noise)[: len(tokens)]
        return *top_of(real, self.width), real[np.arange(len(tokens)), tokens]

    async def answer(self, request: Json) -> Json:
        """Its own, with as much noise as its scores have, but not the same."""
        size, machine = self.noise
        engine = ToyEngine(
            self.error, None, logprobs="own", noise=(size, machine + 999)
        )
        return engine.answer(request | {"seed": 0})

    def replay(self, request: Json, response: Json) -> Json:
        """As a validator records it."""
        ids, logprobs, own = self.along(request, tokens := tokens_of(response))
        rows = zip(tokens, ids, logprobs, own.tolist(), strict=True)
        content = [position_of(*row) | {"logprob": logprob} for *row, logprob in rows]
        usage = response["usage"]
        return {"choices": [{"logprobs": {"content": content}}], "usage": usage}

    async def render(self, case: Job, request: Json) -> Rendering:
        return _ToyRendering(
            prompt=[*PROMPT],
            prompt_length=len(PROMPT),
            vocabulary=None,
            vocab_size=VOCAB_SIZE,
            defaults={"temperature": 1},
            end_ids=frozenset([END]),
            request=request,
            model=self,
        )


def tokens_of(response: Json) -> list[int]:
    return response["choices"][0]["token_ids"]


def toy_request(number: int, **fields: Any) -> Json:
    messages = [{"role": "user", "content": f"Question {number}"}]
    return {"messages": messages, "seed": number, "max_tokens": 64, **fields}


def judged(body: Json, width: int = 20) -> ValidationResponse:
    judge = Judge(ToyReference(width), DEFAULT)
    return asyncio.run(judge.validate({"draw": "vllm", "per_position": True} | body))


def position_of(token: int, ids: np.ndarray, logprobs: np.ndarray) -> Json:
    pairs = zip(ids.tolist(), logprobs.tolist(), strict=True)
    top = [{"token": f"token_id:{i}", "logprob": value} for i, value in pairs]
    return {"token": f"token_id:{token}", "top_logprobs": top}
