# SPDX-License-Identifier: Apache-2.0
"""The request of a spot check: short, greedy, with no tool and nothing to store."""

import json
import secrets
from typing import Any

from vllm_verify.references.chat.baseline import Question
from vllm_verify.references.own_prompts import make_prompt
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json

_LEAST_TOKENS, _MOST_TOKENS = 48, 80
_LONGEST_PROMPT = 600
_PROMPT_FIELDS = {
    Route.CHAT: ("messages",),
    Route.MESSAGES: ("messages", "system"),
    Route.RESPONSES: ("input", "instructions"),
    Route.COMPLETIONS: ("prompt",),
}


def app_prompt(request: Json, route: Route) -> Json | None:
    """The fields of its prompt, if that is short and only text."""
    prompt = {n: request[n] for n in _PROMPT_FIELDS[route] if request.get(n)}
    is_text = prompt and all(map(_is_text, prompt.values()))
    return prompt if is_text and len(json.dumps(prompt)) <= _LONGEST_PROMPT else None


def spot_request(like: Json, route: Route, prompt: Json | None) -> tuple[Json, int]:
    """With the most tokens that it should cost. It has a prompt of our own if none is
    given. From the app's it takes only the model, the routing and its limit's name."""
    if prompt is None:
        name, text = _PROMPT_FIELDS[route][0], make_prompt()
        turns = [{"role": "user", "content": text}]
        prompt = {name: turns if name == "messages" else text}
    names = [name for name in route.limit_fields if name in like] or route.limit_fields
    limit = _LEAST_TOKENS + secrets.randbelow(_MOST_TOKENS - _LEAST_TOKENS + 1)
    request = {**prompt, "temperature": 0, names[-1]: limit}
    request |= _routing(like)
    request |= {"store": False} if route is Route.RESPONSES else {}
    return request, limit + len(json.dumps(prompt))


def baseline_request(like: Json, question: Question) -> tuple[Json, int]:
    """For the chat route, since the baseline's answer is of that."""
    limit = max(len(question.answer.tokens), 1)
    request = question.request | {"temperature": 0, "max_tokens": limit}
    return request | _routing(like), limit + len(json.dumps(question.request))


def _routing(like: Json) -> Json:
    return {name: like[name] for name in ("model", "provider") if name in like}


def _is_text(value: Any) -> bool:
    match value:
        case str():
            return True
        case [*_, {"role": "user"}] if len(value) < _LONGEST_PROMPT:
            return all(map(_is_plain_turn, value))
    return False


def _is_plain_turn(turn: Any) -> bool:
    match turn:
        case {"role": "system" | "user" | "assistant", "content": str(), **others}:
            return not others
    return False
