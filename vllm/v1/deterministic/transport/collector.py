# SPDX-License-Identifier: Apache-2.0
"""Gathers a request's records in the front end, and hands them to its outputs."""

from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from vllm._artifact_json import position_json
from vllm.logger import init_logger

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput
    from vllm.sampling_params import SamplingParams

logger = init_logger(__name__)


class RecordCollector:
    def __init__(self, header: dict[str, Any] | None, as_json: bool = False) -> None:
        self._header = header
        self._is_artifact = header is not None
        self._as_json = as_json
        self._pending: list[Any] = []

    @classmethod
    def for_request(cls, params: "SamplingParams | None") -> "RecordCollector | None":
        if params is None:
            return None
        if params.inference_id is not None:
            return cls(params._artifact_header, params._positions_as_json)
        return cls(None) if params._given_tokens else None

    def add(self, record: bytes | np.ndarray | None, num_tokens: int = 1) -> bool:
        """Take positions' JSON, or measurements. False fails the request.

        A stop string may have left fewer tokens than there are positions.
        """
        if type(record) is bytes:
            self._pending += record.split(b"\n")[:num_tokens]
            return True
        if not isinstance(record, np.ndarray) or not len(record):
            logger.error(
                "A token has no record: its logits were NaN or all masked, "
                "or this model runner does not sample by the contract."
            )
            return False
        # One decoded row may be a view of the whole step's message.
        self._pending.append(record.copy() if len(record) == 1 else record)
        return True

    def attach(self, output: "CompletionOutput", is_delta: bool) -> None:
        """Give a delta what is new, with the header once, and a final output all."""
        if not self._pending or not (is_delta or output.finished()):
            return
        pending, self._pending = self._pending, []
        if not self._is_artifact:
            is_whole = len(pending) == 1  # From a prefill, and too large to copy.
            output.measurements = pending[0] if is_whole else np.concatenate(pending)
            return
        positions = pending if self._as_json else list(map(orjson.loads, pending))
        output.artifact = {**(self._header or {}), "positions": positions}
        self._header = None


def format_position(token: int, entries: np.ndarray) -> dict[str, Any]:
    return orjson.loads(position_json(token, np.ascontiguousarray(entries, np.int64)))
