# SPDX-License-Identifier: Apache-2.0
"""Gathers a request's records in the front end, and hands it to its outputs."""

from typing import TYPE_CHECKING, Any

import numpy as np

from vllm.logger import init_logger
from vllm.v1.deterministic.params import Purpose
from vllm.v1.sample.deterministic_utils import TAIL
from vllm.v1.sample.ops.deterministic import TAIL_ID

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput
    from vllm.sampling_params import SamplingParams

logger = init_logger(__name__)


class RecordCollector:
    def __init__(self, header: dict[str, Any] | None) -> None:
        self._header = header
        self._is_artifact = header is not None
        self._pending: list[np.ndarray] = []

    @classmethod
    def for_request(cls, params: "SamplingParams | None") -> "RecordCollector | None":
        if params is None:
            return None
        if params.inference_id is not None:
            return cls(params._artifact_header)
        given = params._given_tokens
        return cls(None) if given and given.purpose is not Purpose.REPEAT else None

    def add(self, record: np.ndarray | None) -> bool:
        """Take one token's record. False means that the request must fail."""
        if record is None or not len(record):
            logger.error(
                "A token has no record: its logits were NaN or all masked, "
                "or this model runner does not sample by the contract."
            )
            return False
        self._pending.append(record)
        return True

    def attach(self, output: "CompletionOutput", is_delta: bool) -> None:
        """Give a delta what is new, with the header once, and a final output all."""
        if not self._pending or not (is_delta or output.finished()):
            return
        pending, self._pending = self._pending, []
        if not self._is_artifact:
            output.measurements = np.concatenate(pending)
            return
        # Not strict: the token that fails a request has no record.
        pairs = zip(output.token_ids, pending, strict=False)
        positions = [format_position(token, entries) for token, entries in pairs]
        output.artifact = {**(self._header or {}), "positions": positions}
        self._header = None


def format_position(token: int, entries: np.ndarray) -> dict[str, Any]:
    # Exact: the values have at most 10 digits, and binary64 holds 15.
    logprobs = {
        TAIL if token_id == TAIL_ID else str(token_id): f"{millionths / 1e6:.6f}"
        for token_id, millionths in entries.tolist()
    }
    return {"token": str(token), "logprobs": logprobs}
