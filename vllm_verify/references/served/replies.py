# SPDX-License-Identifier: Apache-2.0
"""Reads the logprobs of a prompt out of a reply, and trusts none of it."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np

from vllm_verify.references.served.connection import Unusable, decode
from vllm_verify.scores.lists import LARGEST_VOCABULARY
from vllm_verify.wire.logprobs import LogprobTable
from vllm_verify.wire.routes import Route

# bfloat16 rounds a logprob by less than this.
_ROUNDING = 0.02
_PATH = Route.COMPLETIONS
_Row = tuple[Iterable[int], Iterable[Any]]
"""Its ids, and their logprobs."""
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=LARGEST_VOCABULARY)]


class _PromptLogprob(msgspec.Struct, gc=False):
    logprob: float


# A row is decoded at a time, so that no call holds the GIL for long.
class Echo(msgspec.Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[msgspec.Raw] | dict[str, Any] | None = None
    token_ids: list[float] | None = None
    content: list[msgspec.Raw] | None = None
    """In place of the others, as chat has it."""


class _Entry(msgspec.Struct, gc=False):
    token_id: TokenId
    logprob: float | None = None
    top_logprobs: list["_Entry"] | None = None


class _MetaInfo(msgspec.Struct):
    input_token_logprobs: list[tuple[float | None, int, Any]]
    input_top_logprobs: list[msgspec.Raw]
    weight_version: Any = None


class Generated(msgspec.Struct):
    """By SGLang's own route."""

    meta_info: _MetaInfo
    prompt_token_ids: list[int] = []


class Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    prompt_logprobs: list[msgspec.Raw] | None = None
    logprobs: Echo | None = None
    prompt_token_ids: list[int] | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None


class Reply(msgspec.Struct):
    choices: list[Choice]
    model: Any = None
    system_fingerprint: Any = None
    usage: _Usage | None = None
    prompt: list[Choice] | str | None = None
    """Together has a prompt's logprobs here."""


def read_reply(content: bytes, prompts: int) -> Reply:
    reply = decode(content, Reply, _PATH)
    reply.choices.sort(key=lambda choice: choice.index)
    if [choice.index for choice in reply.choices] != list(range(prompts)):
        raise Unusable("did not give one choice for each prompt.")
    if isinstance(reply.prompt, list) and len(reply.prompt) == prompts:
        for choice, prompt in zip(reply.choices, reply.prompt, strict=True):
            choice.logprobs = prompt.logprobs or choice.logprobs
    return reply


def read_prompt_logprobs(
    choice: Choice, tokens: Sequence[int], start: int, width: int
) -> LogprobTable:
    """Of the tokens from `start` on."""
    if (raws := choice.prompt_logprobs) is None:
        raise Unusable("gave no `prompt_logprobs`.")
    _check_length(len(raws), len(tokens))

    def rows(kind: Any, first: int, end: int) -> Iterable[dict[int, Any]]:
        decode_row = msgspec.json.Decoder(dict[TokenId, kind]).decode
        for place in range(first, end):
            if tokens[place] not in (row := decode_row(raws[place])):
                raise other_token(place)
            yield row

    def entries() -> Iterable[_Row]:
        for _ in rows(msgspec.Raw, 1, start):  # They show which prompt it scored.
            pass
        logprob = attrgetter("logprob")
        for row in rows(_PromptLogprob, start, len(tokens)):
            yield row, map(logprob, row.values())

    return _tabulate(entries(), tokens[start:], None, width)


def read_entries(
    choice: Choice, tokens: Sequence[int], start: int, width: int
) -> LogprobTable:
    """Of an echo whose entries have a `token_id`, as Fireworks gives it."""
    if choice.logprobs is None or (content := choice.logprobs.content) is None:
        raise Unusable("gave no `logprobs.content` for `echo`.")
    entries = [decode(raw, _Entry, _PATH) for raw in content]
    check_ids([entry.token_id for entry in entries], tokens)
    scored = entries[start : len(tokens)]
    rows = ({t.token_id: t.logprob for t in e.top_logprobs or ()} for e in scored)
    own = [entry.logprob for entry in scored]
    return _tabulate(((r, r.values()) for r in rows), tokens[start:], own, width)


def read_generated(
    generated: Generated, tokens: Sequence[int], start: int, width: int
) -> LogprobTable:
    info = generated.meta_info
    check_ids([token for _, token, _ in info.input_token_logprobs], tokens)
    _check_length(len(info.input_top_logprobs), len(tokens))
    decoder = msgspec.json.Decoder(list[tuple[float, TokenId, Any]])
    lists = map(decoder.decode, info.input_top_logprobs[start:])
    rows = ({token: logprob for logprob, token, _ in each} for each in lists)
    own = [entry[0] for entry in info.input_token_logprobs[start : len(tokens)]]
    return _tabulate(((r, r.values()) for r in rows), tokens[start:], own, width)


def read_echo(
    echo: Echo, count: int, start: int, width: int
) -> tuple[LogprobTable, list[str]]:
    """Of the tokens from `start` up to `count`. A generated one may follow.
    In place of ids, the table has places in the list of names."""
    if not isinstance(lists := echo.top_logprobs, list):
        raise Unusable("gave a prompt's logprobs with no lists of likely tokens.")
    for column in echo.tokens, echo.token_logprobs, lists:
        _check_length(len(column) - (len(column) == count + 1), count)
    places = defaultdict[str, int](itertools.count().__next__)
    own = [places[name] for name in echo.tokens[start:count]]
    rows = map(msgspec.json.Decoder(dict[str, float]).decode, lists[start:count])
    entries = ((map(places.__getitem__, row), row.values()) for row in rows)
    table = _tabulate(entries, own, echo.token_logprobs[start:count], width)
    return table, list(places)


def check_ids(scored: Sequence[float], sent: Sequence[int]) -> None:
    """A generated one may follow."""
    _check_length(len(scored) - (len(scored) == len(sent) + 1), len(sent))
    for place, token in enumerate(sent):
        if scored[place] != token:
            raise other_token(place)


def other_token(place: int) -> Unusable:
    return Unusable(f"scored another token than it was sent, at position {place}.")


def _check_length(given: int, sent: int) -> None:
    if given != sent:
        why = "it truncates" if given < sent else "it adds some, such as a start token"
        raise Unusable(f"scored {given:,} tokens of {sent:,}: {why}.")


def _tabulate(
    entries: Iterable[_Row],
    tokens: Sequence[int],
    own_logprobs: Sequence[float | None] | None,
    width: int,
) -> LogprobTable:
    ids, logprobs, ends = array("q"), array("d"), [0]
    try:
        for row_ids, row_logprobs in entries:
            ids.fromlist([*row_ids])
            logprobs.fromlist([*row_logprobs])
            ends.append(len(ids))
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
        raise Unusable(f"gave logprobs that are unreadable: {error}.") from None
    counts, own = np.diff(ends), np.array(tokens, int)
    if len(wrong := counts[(counts < 1) | (counts > width + 1)]):
        raise Unusable(f"lists {wrong[0]} entries where {width} were asked for.")
    rows = LogprobTable.empty(len(own), width + 1)
    is_entry = np.arange(width + 1) < counts[:, None]
    rows.ids[is_entry], rows.logprobs[is_entry] = ids, logprobs
    is_own = rows.ids == own[:, None]
    rows.token[is_own.any(1)] = rows.logprobs[is_own]
    if own_logprobs is not None:
        token = np.array(own_logprobs, float)
        # Tokens with one text share an entry. SGLang keeps the least likely, so such a
        # list may lack any of the likeliest, and is left out.
        is_merged = counts < min(width, np.median(counts))
        rows.ids[is_merged], rows.logprobs[is_merged] = -1, -np.inf
        if (rows.token < token - _ROUNDING)[~is_merged].any():
            raise Unusable("gave one token two logprobs.")
        rows = rows._replace(token=token)
    _check_numbers(rows)
    return _in_order(rows, own, width)


def _check_numbers(rows: LogprobTable) -> None:
    if np.isnan(rows.token).any():
        raise Unusable("gave no logprob for a token.")
    if max(rows.token.max(initial=0), rows.logprobs.max(initial=0)) > _ROUNDING or (
        np.exp(rows.logprobs).sum(1).max(initial=0) > 1 + _ROUNDING
    ):
        raise Unusable("gave probabilities that add up to more than 1.")


def _in_order(rows: LogprobTable, own: np.ndarray, width: int) -> LogprobTable:
    order = np.argsort(-rows.logprobs, axis=1, kind="stable")
    ids, logprobs = (np.take_along_axis(a, order, 1) for a in (rows.ids, rows.logprobs))
    # A server adds the token's own entry, whatever its rank. If that is the last one,
    # likelier tokens may have been left out before it.
    counts = (ids >= 0).sum(1)
    each, last = np.arange(len(ids)), counts - 1
    is_added = (ids[each, last] == own) & (logprobs[each, last] < np.log(0.5))
    is_added &= (counts > 1) | (width > 1)
    ids[each[is_added], last[is_added]] = -1
    return LogprobTable(ids[:, :width], logprobs[:, :width], rows.token)
