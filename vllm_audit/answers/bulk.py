# SPDX-License-Identifier: Apache-2.0
"""Most of a response is logprobs. This takes such fields out without building them."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

_ANSWER = msgspec.json.Decoder(dict[str, Raw])
_CHOICES = msgspec.json.Decoder(list[dict[str, Raw]])


def replaced(data: bytes, is_bulk: Callable[[str, Raw], bool], value: bytes) -> bytes:
    """With this value in those fields of each choice. Odd JSON stays as it is."""
    try:
        answer = _ANSWER.decode(data)
        choices = _CHOICES.decode(answer["choices"])
    except (ValueError, KeyError, RecursionError):
        return data
    for choice in choices:
        choice |= {n: Raw(value) for n, field in choice.items() if is_bulk(n, field)}
    return msgspec.json.encode({**answer, "choices": choices})


def without_logprobs(response: Any) -> Any:
    """Of a response's text, whole or streamed. It is not fit to be judged."""
    if not isinstance(response, str):
        return response
    data = response.encode(errors="surrogatepass")
    pieces = [data] if data.startswith(b"{") else data.split(b"\n\ndata: ")
    lighter = (replaced(own, lambda n, _: n == "logprobs", b"null") for own in pieces)
    return b"\n\ndata: ".join(lighter).decode(errors="surrogatepass")
