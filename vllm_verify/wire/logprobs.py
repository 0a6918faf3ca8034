# SPDX-License-Identifier: Apache-2.0
"""Reads the tokens and top logprobs that a choice's `logprobs` report."""

import math
from itertools import chain
from typing import Any, NamedTuple

from vllm_verify.wire.document import MAX_POSITIONS, check_limit
from vllm_verify.wire.request import as_binary64
from vllm_verify.wire.shapes import Json, check_object, malformed, member

MAX_TOP_LOGPROBS = 5
ID_PREFIX = "token_id:"
# What JSON carries in place of minus infinity.
LOGPROB_FLOOR = -9999.0

Token = int | bytes


class Logprobs(NamedTuple):
    tokens: list[Token]
    top_tokens: list[Token]
    top_logprobs: list[float]
    """The entries of all positions, one after another. NaN where there is no number."""
    counts: list[int]
    """How many entries each position has."""

    @property
    def has_ids(self) -> bool:
        return bool(self.tokens) and isinstance(self.tokens[0], int)


def positions_of(choice: Json) -> list[Any]:
    return member(member(choice, "logprobs", dict), "content", list)


def completion_positions_of(choice: Json) -> list[Json]:
    """/v1/completions has a table in place of `content`. One that is odd gives none."""
    table = member(choice, "logprobs", dict)
    tokens, tops = table.get("tokens"), table.get("top_logprobs")
    if not (type(tokens) is type(tops) is list and len(tokens) == len(tops)):
        return []
    if set(map(type, tokens)) - {str} or set(map(type, tops)) - {dict}:
        return []
    return [
        {
            "token": token,
            "top_logprobs": [{"token": t, "logprob": v} for t, v in top.items()],
        }
        for token, top in zip(tokens, tops, strict=True)
    ]


def read_logprobs(positions: list[Any], content: str) -> Logprobs:
    """`content` tells ids from an answer that is all digits."""
    check_limit(len(positions), MAX_POSITIONS, "positions")
    tops = []
    for position in positions:
        check_object(position, "A position of `logprobs`")
        tops.append(member(position, "top_logprobs", list)[:MAX_TOP_LOGPROBS])
    entries = list(chain.from_iterable(tops))
    if set(map(type, entries)) - {dict}:
        for entry in entries:
            check_object(entry, "An entry of `top_logprobs`")
    tokens = _tokens(positions + entries, len(positions), content)
    values = (as_binary64(entry.get("logprob")) for entry in entries)
    return Logprobs(
        tokens[: len(positions)],
        tokens[len(positions) :],
        [value if math.isfinite(value) else math.nan for value in values],
        list(map(len, tops)),
    )


def _tokens(entries: list[Json], num_sampled: int, content: str) -> list[Token]:
    names = [member(entry, "token", str) for entry in entries]
    digits = [name.removeprefix(ID_PREFIX) for name in names]
    is_text = bool(content) and "".join(names[:num_sampled]).startswith(content)
    if not is_text and all(
        name.isascii() and name.isdigit() and len(name) <= 10 for name in digits
    ):
        return list(map(int, digits))
    try:
        return [
            bytes(member(entry, "bytes", list)) or name.encode(errors="replace")
            for entry, name in zip(entries, names, strict=True)
        ]
    except (TypeError, ValueError):
        raise malformed("`bytes` must list numbers from 0 to 255.") from None
