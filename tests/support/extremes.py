# SPDX-License-Identifier: Apache-2.0
"""Every numeric field of a chat request, at its extremes."""

import math
import re

from tests.support.answers import ask, outcome
from tests.support.servers import CHAT, VALIDATE, Json, Server
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

_INTEGERS = (-(10**30), -1, 2**31, 2**63 - 1, 2**64)
_FLOATS = (-1e39, 5e-324, 1e-36, 3.4e38, 1e39, math.nan)


def _extremes(annotation: object) -> tuple[object, ...]:
    text = str(annotation)
    if re.search(r"\b(dict|list)\[", text):
        return ()
    if re.search(r"\bfloat\b", text):
        return _FLOATS
    return _INTEGERS if re.search(r"\bint\b", text) else ()


def extreme_fields() -> list[Json]:
    fields: list[Json] = [
        {name: value, **({"logprobs": True} if name == "top_logprobs" else {})}
        for name, field in ChatCompletionRequest.model_fields.items()
        for value in _extremes(field.annotation)
    ]
    fields += [{"logit_bias": {"260": value}} for value in _FLOATS]
    for value in _INTEGERS:
        fields += [
            {"logit_bias": {str(value): 1}},
            {"allowed_token_ids": [value]},
            {"stop_token_ids": [value], "min_tokens": 1},
            {"logprob_token_ids": [value], "logprobs": True},
            {"vllm_xargs": {"a": value}},
            {"repetition_detection": {"max_pattern_size": value, "min_count": 2}},
            {"repetition_detection": {"max_pattern_size": 1, "min_count": value}},
        ]
    return fields


def check_extremes(server: Server, fields: list[Json]) -> None:
    """Each is refused as the client's error, by both routes, or is honest."""
    plain = ask("Hi", max_tokens=2, logit_bias={"2": 100})
    some_answer, failures = server.chat(plain), []
    for extreme in fields:
        request = {**plain, **extreme}
        reply = server.post(CHAT, request)
        body = {
            "request": request,
            "response": reply.json() if reply.ok else some_answer,
        }
        checked = server.post(VALIDATE, body)
        if reply.ok:
            found = outcome(checked.json()) if checked.ok else checked.text
            if found != ("honest", None, None):
                failures.append((extreme, checked.text[:300]))
        elif reply.status_code != 400 or checked.status_code >= 500:
            failures.append((extreme, reply.text, checked.status_code))
        assert server.send("GET", "/health").ok, (extreme, failures)
    assert not failures, "\n".join(map(str, failures))
