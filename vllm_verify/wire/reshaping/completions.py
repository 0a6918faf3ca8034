# SPDX-License-Identifier: Apache-2.0
"""/v1/completions, whose choices have a `text`."""

from typing import Any

from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.shapes import Json, malformed, member

# Chat has these beside its choices.
_OF_THE_PROMPT = "prompt_token_ids", "prompt_logprobs"


def completion_as_chat(response: Any, scan: FieldScan) -> Any:
    if isinstance(response, list):
        return [_as_chat(c, "chat.completion.chunk", "delta", scan) for c in response]
    return _as_chat(response, "chat.completion", "message", scan)


def _as_chat(value: Any, kind: str, part: str, scan: FieldScan) -> Json:
    response = scan.copy_of(value, "A response or chunk")
    if response.get("object") not in (None, "text_completion") and not scan.is_foreign:
        scan.anomalies.append("`object` is not `text_completion`.")
    choices = [scan.copy_of(c, "A choice") for c in member(response, "choices", list)]
    for choice in choices:
        if part in choice and not scan.is_foreign:
            raise malformed(f"A completion's choice has a `{part}`.")
        if scan.is_foreign:  # Together has these two as well.
            choice[f"own_{part}"] = choice.get(part)
            choice.setdefault("finish_reason", response.get("finish_reason"))
        choice[part] = {"content": choice.pop("text", None)}
        for name in _OF_THE_PROMPT:
            if (own := choice.pop(name, None)) is None:
                continue
            if response.get(name) is None:
                response[name] = own
            elif name == "prompt_token_ids" and response[name] != own:
                scan.anomalies.append("The choices differ in `prompt_token_ids`.")
    return response | {"object": kind, "choices": choices}
