# SPDX-License-Identifier: Apache-2.0
"""An engine with no model: it answers the real AsyncLLM with recorded steps."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from vllm.v1.deterministic.transport.records import RecordTensors
from vllm.v1.engine import (
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    FinishReason,
)
from vllm.v1.metrics.stats import PrefillStats, SchedulerStats
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

# Enough turns of the event loop for every client to be sent its token, as happens
# during a forward pass. With fewer, deltas would merge and streams would look cheap.
_TURNS_PER_STEP = 8


@dataclass(slots=True)
class _Progress:
    limit: int
    done: int = 0


class RecordedEngine:
    """Stands in for the EngineCoreClient. It keeps two batches, of plain requests and
    of verifiable ones, so that a benchmark can step them in turn."""

    engine_ranks_managed = [0]
    resources = SimpleNamespace(engine_dead=False)

    def __init__(self, draws: torch.Tensor, tokens: Sequence[int]) -> None:
        self.seconds = 0.0
        """CPU time that the engine's process would have spent, not the API's."""
        self._draws, self._tokens = draws, tokens
        self._batches: tuple[dict[str, _Progress], ...] = {}, {}
        self._arrival = asyncio.Event()
        self._messages: asyncio.Queue[list[bytes]] = asyncio.Queue()
        self._encoder = MsgpackEncoder()
        self._decoder = MsgpackDecoder(EngineCoreOutputs)

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        self._encoder.encode(request)
        params = request.sampling_params
        assert params is not None and params.max_tokens is not None
        batch = self._batches[params.inference_id is not None]
        batch[request.request_id] = _Progress(params.max_tokens)
        self._arrival.set()

    async def get_output_async(self) -> EngineCoreOutputs:
        return self._decoder.decode(await self._messages.get())

    def shutdown(self, **_: Any) -> None:
        pass

    def tokens_in_flight(self, verifiable: bool) -> int:
        return sum(request.done for request in self._batches[verifiable].values())

    async def fill(self, verifiable: bool) -> None:
        while len(self._batches[verifiable]) < len(self._draws):
            self._arrival.clear()
            await self._arrival.wait()

    async def step(self, verifiable: bool, finish_all: bool = False) -> None:
        start = time.thread_time()
        frames: Any = self._encoder.encode(self._outputs(verifiable, finish_all))
        self._messages.put_nowait([bytes(frame) for frame in frames])
        self.seconds += time.thread_time() - start
        for _ in range(_TURNS_PER_STEP):
            await asyncio.sleep(0)

    def _outputs(self, verifiable: bool, finish_all: bool) -> EngineCoreOutputs:
        """What the model runner and the scheduler do with a step's records."""
        batch, records, outputs = self._batches[verifiable], None, []
        if verifiable:
            records = RecordTensors(list(batch), self._draws).to_numpy()
        for req_id, request in list(batch.items()):
            tokens = [self._tokens[request.done % len(self._tokens)]]
            request.done += 1
            if is_last := finish_all or request.done == request.limit:
                del batch[req_id]
            output = EngineCoreOutput(
                req_id,
                tokens,
                finish_reason=FinishReason.LENGTH if is_last else None,
                prefill_stats=PrefillStats() if request.done == 1 else None,
                record=records.for_request(req_id) if records else None,
                position=records.position(req_id, tokens) if records else None,
            )
            outputs.append(output)
        return EngineCoreOutputs(outputs=outputs, scheduler_stats=SchedulerStats())
