# SPDX-License-Identifier: Apache-2.0
"""Takes keys out of an answer before it is stored. A response may repeat one."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from vllm_verify.wire.conversation import as_conversation
from vllm_verify.wire.credentials import without_credentials

_WORD = re.compile(r"[\w+~-]{8,}", re.ASCII)
# A plain word or a number could as well be a part of any response.
_LIKE_A_KEY = re.compile(r".{20,}|.*[a-z].*\d.*|.*\d.*[a-z].*", re.IGNORECASE)
_NOT_KEPT = "The answer's own text repeats a key, so it was not kept."


def without_keys(
    request: dict[str, Any], response: Any, others: Iterable[str] = ()
) -> tuple[dict[str, Any], Any]:
    """Both of them. `others` went with the request, in its headers or its query."""
    request = without_credentials(request, removed := [*others])
    if not (keys := set(_keys_in(removed))):
        return request, response
    text = response if isinstance(response, str) else json.dumps(response)
    repeated = [key for key in keys if key in text and key not in json.dumps(request)]
    if not repeated:
        return request, response
    for key in sorted(repeated, key=len, reverse=True):
        text = text.replace(key, "***")
    masked = text if isinstance(response, str) else json.loads(text)
    before, after = (as_conversation(request, r).answers for r in (response, masked))
    # A text that is not that of its tokens would look like fraud.
    return request, masked if before == after else _NOT_KEPT


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from filter(_LIKE_A_KEY.fullmatch, _WORD.findall(value[:8192]))
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _keys_in(each)
