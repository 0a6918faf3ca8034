# SPDX-License-Identifier: Apache-2.0
"""Reads the tokens and top logprobs that a choice's `logprobs` report."""

import math
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from vllm_verify.wire.document import MAX_POSITIONS, check_limit
from vllm_verify.wire.request import as_binary64
from vllm_verify.wire.shapes import (
    Json,
    check_object,
    malformed,
    member,
    members,
    read_count,
)

MAX_TOP_LOGPROBS = 5
ID_PREFIX = "token_id:"
# What JSON carries in place of minus infinity.
LOGPROB_FLOOR = -9999.0
_ID_LENGTHS = set(range(1, 11))

Token = int | bytes


class LogprobTable(NamedTuple):
    """One row for each token of a text."""

    ids: np.ndarray
    logprobs: np.ndarray
    """[n, width] The top logprobs. Padded with -1 and -inf."""
    token: np.ndarray
    """[n] The token's own logprob. NaN where it is not known."""

    @classmethod
    def empty(cls, count: int, width: int) -> Self:
        shape = count, width
        return cls(np.full(shape, -1), np.full(shape, -np.inf), np.full(count, np.nan))

    @classmethod
    def of(cls, counts: list[int], ids: ArrayLike, logprobs: ArrayLike) -> Self:
        """From the entries of all rows, one after another."""
        table = cls.empty(len(counts), width := max(counts))
        is_entry = np.arange(width) < np.array(counts)[:, None]
        table.ids[is_entry], table.logprobs[is_entry] = ids, logprobs
        return table


class Logprobs(NamedTuple):
    """As an executor reports them, before a tokenizer has turned bytes into ids."""

    tokens: list[Token]
    top_tokens: list[Token]
    top_logprobs: list[float]
    """The entries of all positions, one after another. NaN where there is no number."""
    counts: list[int]
    """How many entries each position has."""

    @property
    def has_ids(self) -> bool:
        return bool(self.tokens) and isinstance(self.tokens[0], int)


def _table_of(choice: Json) -> Json:
    """Its `logprobs`. In Together's streams they are one number, which is of no use."""
    return table if isinstance(table := choice.get("logprobs"), dict) else {}


def positions_of(choice: Json) -> list[Any]:
    return member(_table_of(choice), "content", list)


def completion_positions_of(choice: Json) -> list[Json]:
    """/v1/completions has a table in place of `content`. One that is odd gives none."""
    table = _table_of(choice)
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


def top_entries(positions: list[Any], width: int) -> tuple[list[Json], list[int]]:
    """The first `width` of each position's `top_logprobs`, joined, and their counts."""
    check_limit(len(positions), MAX_POSITIONS, "positions")
    _check_objects(positions, "A position of `logprobs`")
    tops = [top[:width] for top in members(positions, "top_logprobs", list)]
    entries = list(chain.from_iterable(tops))
    _check_objects(entries, "An entry of `top_logprobs`")
    return entries, list(map(len, tops))


def read_logprobs(positions: list[Any], content: str, by_id: bool = False) -> Logprobs:
    """`content` tells ids from an answer that is all digits. `by_id` reads each
    entry's `token_id`, as Fireworks has it."""
    entries, counts = top_entries(positions, MAX_TOP_LOGPROBS)
    if by_id:
        tokens: list[Token] = [read_count(e, "token_id") for e in positions + entries]
    else:
        tokens = _tokens(positions + entries, len(positions), content)
    values: list[Any] = [entry.get("logprob") for entry in entries]
    if set(map(type, values)) - {float} or not math.isfinite(sum(values)):
        numbers = map(as_binary64, values)
        values = [value if math.isfinite(value) else math.nan for value in numbers]
    return Logprobs(tokens[: len(positions)], tokens[len(positions) :], values, counts)


def _check_objects(values: list[Any], name: str) -> None:
    if set(map(type, values)) - {dict}:
        for value in values:
            check_object(value, name)


def _are_ids(names: list[str]) -> bool:
    whole = "".join(names)
    return whole.isascii() and whole.isdigit() and set(map(len, names)) <= _ID_LENGTHS


def _tokens(entries: list[Json], num_sampled: int, content: str) -> list[Token]:
    names = members(entries, "token", str)
    digits = [name.removeprefix(ID_PREFIX) for name in names]
    is_text = bool(content) and "".join(names[:num_sampled]).startswith(content)
    if not is_text and _are_ids(digits):
        return list(map(int, digits))
    try:
        return [
            bytes(member(entry, "bytes", list)) or name.encode(errors="replace")
            for entry, name in zip(entries, names, strict=True)
        ]
    except (TypeError, ValueError):
        raise malformed("`bytes` must list numbers from 0 to 255.") from None
