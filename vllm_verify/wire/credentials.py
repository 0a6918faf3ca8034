# SPDX-License-Identifier: Apache-2.0
"""Takes keys out of a request's body, where LiteLLM and MCP servers have them."""

import re
from typing import Any

_CREDENTIAL = re.compile(
    r"secret|password|credential|authorization|header|cookie|url$|api_base"
    r"|access.?key|api.?key|private.?key"
    r"|(^|_|access|ad|auth|bearer|identity|session)(?<!bos_)(?<!eos_)token$",
    re.IGNORECASE,
)
# The model is shown these, so a change would make the prompt another.
_SHOWN = {
    *("messages", "prompt", "input", "system", "documents", "chat_template_kwargs"),
    *("parameters", "input_schema", "input_examples", "response_format", "format"),
    *("structured_outputs", "guided_json", "enforced_tokens"),
    *("function", "functions", "output_schema"),
}


def without_credentials(value: Any, removed: list[Any] | None = None) -> Any:
    if isinstance(value, list):
        return [without_credentials(each, removed) for each in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, each in value.items():
        if not (_CREDENTIAL.search(name) and isinstance(each, str | dict | list)):
            kept[name] = each if name in _SHOWN else without_credentials(each, removed)
        elif removed is not None:
            removed.append(each)
    return kept
