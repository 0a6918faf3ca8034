# SPDX-License-Identifier: Apache-2.0
"""A provider's state, and a stored answer, in plain words."""

import json
from collections.abc import Iterator
from typing import Any

SKIPPED = {
    "client_left": "the app left before the end",
    "database_down": "the database was down",
    "no_fixed_input": "a stored conversation or a built-in tool",
    "not_one_sampled_answer": "beam search, or several prompts",
    "not_stored": "it could not be stored",
    "other_route": "a route that the gateway does not audit",
    "provider_error": "the provider gave an error, and no answer",
    "queue_full": "the queue was full",
    "too_large": "the answer was too large",
    "unknown_model": "no validator serves the model",
    "unreadable_request": "the request was not a JSON object",
    "validator_failed": "the validator kept failing",
    "validator_refused": "the validator refused the request",
}


def turns_of(request: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Who said what. A request may have any shape."""
    for name in "instructions", "prompt", "input", "messages":
        value = request.get(name)
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            for item in value:
                yield (
                    _text(item.get("role") or item.get("type")),
                    _text(item.get("content") or item),
                )
        elif value is not None:
            yield name, _text(value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
