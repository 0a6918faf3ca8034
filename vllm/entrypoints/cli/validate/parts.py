# SPDX-License-Identifier: Apache-2.0
"""Holds a record that was saved in parts, such as events, to one set of limits."""

import json
from typing import Any

from vllm.validation.wire.document import BodyMeter, decode_document

# The meter has a fixed cost for each call, and most events are small.
_BATCH_BYTES = 2**17


class Parts:
    """Counts the body that the parts make up, as the endpoint would."""

    def __init__(self) -> None:
        self._meter = BodyMeter()
        self._uncounted = bytearray(b"{")

    def decode(self, data: bytes) -> Any:
        # Count after decoding: a stray quote in a damaged part would hide the rest.
        value = decode_document(data)
        self.count(data + b",")
        return value

    def count_value(self, value: Any) -> None:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        self.count(text.encode(errors="surrogatepass"))

    def count(self, data: bytes) -> None:
        self._uncounted += data
        if len(self._uncounted) >= _BATCH_BYTES:
            self.check()

    def check(self) -> None:
        """Raise OverLimit if the parts so far are over a limit."""
        self._meter.add(bytes(self._uncounted))
        self._uncounted.clear()
