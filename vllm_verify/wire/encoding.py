# SPDX-License-Identifier: Apache-2.0
"""Writes a record as JSON again, with all that a validator would have seen in it."""

import json
from typing import Any

from vllm_verify.wire.document import RepeatingObject

# Nearly all of a response's bytes are here, where a repeated name does not matter.
_BULKY = ("artifact", "logprobs", "prompt_logprobs", "token_ids", "prompt_token_ids")


class _Members(dict[str, Any]):
    """`json` writes what `items` gives, so this can have a name twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self._pairs = pairs

    def items(self) -> Any:
        return self._pairs


def encode_body(body: dict[str, Any]) -> bytes:
    body = body | {"response": _with_repeats(body["response"])}
    return json.dumps(body, separators=(",", ":"), default=_unpack).encode()


def _with_repeats(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_repeats, value))
    if not isinstance(value, dict):
        return value
    pairs = value.pairs if isinstance(value, RepeatingObject) else value.items()
    return _Members([(n, v if n in _BULKY else _with_repeats(v)) for n, v in pairs])


def _unpack(positions: Any) -> list[dict[str, Any]]:
    """The fork reads an artifact's positions into a sequence of its own."""
    return [position._asdict() for position in positions]
