# SPDX-License-Identifier: Apache-2.0
"""Takes keys out of a request's body, where LiteLLM and MCP servers have them."""

import re
from typing import Any

_CREDENTIAL = re.compile(
    r"secret|password|credential|authorization|header|access.?key|api.?key|private.?key"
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


def without_credentials(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(without_credentials, value))
    if not isinstance(value, dict):
        return value
    return {
        name: each if name in _SHOWN else without_credentials(each)
        for name, each in value.items()
        if not (_CREDENTIAL.search(name) and isinstance(each, str | dict | list))
    }
