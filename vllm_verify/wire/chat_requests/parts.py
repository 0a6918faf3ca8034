# SPDX-License-Identifier: Apache-2.0
"""Reads the lists of a request, and writes the parts of a chat."""

from typing import Any

from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.shapes import Json


def objects(value: Any, name: str) -> list[Json]:
    if not (isinstance(value, list) and all(isinstance(v, dict) for v in value)):
        raise BadRequest(f"`{name}` must be a list of objects.")
    return value


def image_part(url: Any) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: Any, name: Any, arguments: Any) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}
