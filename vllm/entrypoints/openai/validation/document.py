# SPDX-License-Identifier: Apache-2.0
"""Decodes the bytes of a validation body, within stated limits."""

import json
from typing import Any

from vllm.entrypoints.openai.validation.verdicts import BadRequest

MAX_BODY_BYTES = 256 * 2**20


class OverLimit(BadRequest):
    """The body is larger than any real answer needs."""


def decode_document(data: bytes) -> Any:
    if len(data) > MAX_BODY_BYTES:
        raise OverLimit(f"The body is over the limit of {MAX_BODY_BYTES} bytes.")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None
