# SPDX-License-Identifier: Apache-2.0
"""Honest answers of any length, and an engine with no model that measures them."""

import asyncio
import json
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tests.support.logit_cases import step_inputs
from tests.support.traffic import Json
from vllm.entrypoints.openai.validation.detokenizing import detokenize
from vllm.entrypoints.openai.validation.rendered import Rendered
from vllm.v1.deterministic.measuring.measure import measure
from vllm.v1.deterministic.params import GivenTokens, draw_rule_of
from vllm.v1.deterministic.transport.collector import format_position
from vllm.v1.engine import (
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    FinishReason,
)
from vllm.v1.metrics.stats import PrefillStats, SchedulerStats
from vllm.v1.sample.deterministic_utils import TAIL, WEIGHT_SCALE, choose_contract
from vllm.v1.sample.measurements import Measurements
from vllm.v1.sample.ops.deterministic import deterministic_sample
from vllm.v1.sample.ops.draw_layout import UNUSED_ID
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.validation.draws import lay_out_draws
from vllm.validation.wire.positions import Position

_DISTINCT_ROWS = 512
_FIRST_WORD = 300  # The special tokens and single bytes come before it.


class RecordedAnswer:
    """The real sampler's listings of random logits, repeated, and drawn from anew."""

    def __init__(self, rendered: Rendered, base_seed: str, length: int) -> None:
        self._rendered = rendered
        self._rule = rule = draw_rule_of(rendered.params)
        shape = _DISTINCT_ROWS, rendered.engine.model_config.get_vocab_size()
        self._logits = 5 * torch.randn(shape, generator=torch.manual_seed(0))
        self._logits[:, :_FIRST_WORD] = -50
        # Equal best logits leave no listing short, which is the worst case.
        self._logits.clamp_(max=15).add_(torch.rand(shape))
        _, listings = deterministic_sample(
            *step_inputs(self._logits, [rule] * shape[0])
        )
        listed = [
            format_position(0, entries[entries[:, 0] != UNUSED_ID])["logprobs"]
            for entries in listings.numpy()
        ]
        self._rows = np.arange(length) % _DISTINCT_ROWS
        self._listed = [listed[row] for row in self._rows]
        unfilled = [Position("0", logprobs) for logprobs in self._listed]
        draws = lay_out_draws(unfilled, rule, choose_contract(rule), base_seed)
        reached = draws.weights.clip(0).cumsum(1) / WEIGHT_SCALE
        columns = (reached > draws.numbers[:, None]).argmax(1)
        drawn = draws.ids[np.arange(length), columns]
        best_unlisted = self._logits.topk(draws.ids.shape[1]).indices[:, -1].numpy()
        self._tail_numbers = np.where(drawn < 0, draws.tail_numbers, np.nan)
        self.tokens = np.where(drawn < 0, best_unlisted[self._rows], drawn).tolist()
        self.entries = sum(map(len, self._listed)) / length
        assert (TAIL in listed[0]) == choose_contract(rule).has_tail

    def body(self, request: Json) -> bytes:
        """The validation body, with every field that a server sends."""
        rendered, count = self._rendered, len(self.tokens)
        header, texts = rendered.header(), detokenize(rendered, self.tokens).texts
        positions = [
            {"token": str(token), "logprobs": logprobs}
            for token, logprobs in zip(self.tokens, self._listed, strict=True)
        ]
        usage = {
            "prompt_tokens": len(rendered.prompt_token_ids),
            "completion_tokens": count,
        }

        def completion(kind: str, is_last: bool, **choice: Any) -> str:
            choice |= {"index": 0, "logprobs": None, "token_ids": None}
            choice["finish_reason"] = "length" if is_last else None
            return _compact(
                {
                    "id": "chatcmpl-a6947b459f4bccd5",
                    "object": kind,
                    "created": 1798180836,
                    "model": header["model"],
                    "choices": [choice],
                    **({"usage": usage} if is_last else {}),
                    "kv_transfer_params": None,
                }
            )

        if request["stream"]:
            chunks = (
                completion(
                    "chat.completion.chunk",
                    i == count - 1,
                    delta={"content": texts[i]},
                    artifact={**({} if i else header), "positions": [positions[i]]},
                    artifact_offset=i,
                )
                for i in range(count)
            )
            response = f"[{','.join(chunks)}]"
        else:
            response = completion(
                "chat.completion",
                True,
                message={"role": "assistant", "content": "".join(texts)},
                artifact={**header, "positions": positions},
            )
        return f'{{"request":{_compact(request)},"response":{response}}}'.encode()

    def measure(self, given: GivenTokens) -> np.ndarray:
        listed, distinct = given.listed, slice(_DISTINCT_ROWS)
        tokens = np.array(self.tokens)
        logits = self._logits[: len(tokens)]
        measured = measure(logits, self._rule, tokens[distinct], listed[distinct])
        packed = measured.numpy()[self._rows]
        own = Measurements.unpack(packed)
        own.token[:] = logits.log_softmax(1).numpy()[self._rows, tokens]
        own.tail_low[:] = self._tail_numbers - 1e-3
        own.tail_high[:] = self._tail_numbers + 1e-3
        return packed


class MeasuringEngine:
    """Stands in for the EngineCoreClient. It measures once, then only repeats that."""

    engine_ranks_managed = [0]
    resources = SimpleNamespace(engine_dead=False)

    def __init__(self) -> None:
        self._waiting: asyncio.Queue[EngineCoreRequest] = asyncio.Queue()
        self._encoder = MsgpackEncoder()
        self._decoder = MsgpackDecoder(EngineCoreOutputs)

    def load(self, answer: RecordedAnswer) -> None:
        self._answer = answer
        self._packed: np.ndarray | None = None

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        self._encoder.encode(request)
        self._waiting.put_nowait(request)

    async def get_output_async(self) -> EngineCoreOutputs:
        request = await self._waiting.get()
        if self._packed is None:
            assert request.sampling_params and request.sampling_params._given_tokens
            self._packed = self._answer.measure(request.sampling_params._given_tokens)
        output = EngineCoreOutput(
            request.request_id,
            [_FIRST_WORD],
            finish_reason=FinishReason.LENGTH,
            prefill_stats=PrefillStats(),
            record=self._packed,
        )
        outputs = EngineCoreOutputs(outputs=[output], scheduler_stats=SchedulerStats())
        frames: Any = self._encoder.encode(outputs)
        return self._decoder.decode(list(map(bytes, frames)))

    def shutdown(self, **_: Any) -> None:
        pass


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
