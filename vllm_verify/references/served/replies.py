# SPDX-License-Identifier: Apache-2.0
"""Reads the logprobs of a prompt out of a reply, and trusts none of it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from vllm_verify.references.served.connection import Unusable, decode
from vllm_verify.wire.logprobs import LogprobTable
from vllm_verify.wire.routes import Route

# bfloat16 rounds a logprob by less than this.
_ROUNDING = 0.02
_PATH = Route.COMPLETIONS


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
    token_id: int
    logprob: float | None = None
    top_logprobs: list["_Entry"] | None = None


class _MetaInfo(msgspec.Struct):
    input_token_logprobs: list[tuple[float | None, int, Any]]
    input_top_logprobs: list[msgspec.Raw]
    weight_version: Any = None


class Generated(msgspec.Struct):
    """By SGLang's own route."""

    meta_info: _MetaInfo


class Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    prompt_logprobs: list[msgspec.Raw] | None = None
    logprobs: Echo | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None


class Reply(msgspec.Struct):
    choices: list[Choice]
    model: Any = None
    system_fingerprint: Any = None
    usage: _Usage | None = None
    prompt: list[Choice] | str | None = None
    """Together has a prompt's logprobs here."""


class Read(NamedTuple):
    """A table as the reply has it, where an id is the place of a name in `names`."""

    rows: LogprobTable
    names: list[Any]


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
) -> Read:
    """Of the tokens from `start` on."""
    if choice.prompt_logprobs is None:
        raise Unusable("gave no `prompt_logprobs`.")
    _check_length(len(choice.prompt_logprobs), len(tokens))
    decoder = msgspec.json.Decoder(dict[int, _PromptLogprob])

    def rows() -> Iterator[dict[int, float]]:
        # The prompt's too: they show that it is the prompt that was sent.
        for place, raw in enumerate((choice.prompt_logprobs or ())[1:], 1):
            if tokens[place] not in (row := decoder.decode(raw)):
                raise other_token(place)
            if place >= start:
                yield {token: entry.logprob for token, entry in row.items()}

    return _tabulate(rows(), tokens[start:], None, width)


def read_entries(choice: Choice, tokens: Sequence[int], start: int, width: int) -> Read:
    """Of an echo whose entries have a `token_id`, as Fireworks gives it."""
    if choice.logprobs is None or (content := choice.logprobs.content) is None:
        raise Unusable("gave no `logprobs.content` for `echo`.")
    entries = [decode(raw, _Entry, _PATH) for raw in content]
    check_ids([entry.token_id for entry in entries], tokens)
    scored = entries[start : len(tokens)]
    rows = ({t.token_id: t.logprob for t in e.top_logprobs or ()} for e in scored)
    own = np.array([entry.logprob for entry in scored], float)
    return _tabulate(rows, tokens[start:], own, width)


def read_generated(
    generated: Generated, tokens: Sequence[int], start: int, width: int
) -> Read:
    info = generated.meta_info
    check_ids([token for _, token, _ in info.input_token_logprobs], tokens)
    _check_length(len(info.input_top_logprobs), len(tokens))
    decoder = msgspec.json.Decoder(list[tuple[float, int, Any]])
    lists = map(decoder.decode, info.input_top_logprobs[start:])
    rows = ({token: logprob for logprob, token, _ in each} for each in lists)
    own = [entry[0] for entry in info.input_token_logprobs[start : len(tokens)]]
    return _tabulate(rows, tokens[start:], np.array(own, float), width)


def read_echo(echo: Echo, count: int, start: int, width: int) -> Read:
    """Of the tokens from `start` up to `count`. A generated one may follow."""
    if not isinstance(lists := echo.top_logprobs, list):
        raise Unusable("gave a prompt's logprobs with no lists of likely tokens.")
    for column in echo.tokens, echo.token_logprobs, lists:
        _check_length(len(column) - (len(column) == count + 1), count)
    decoder = msgspec.json.Decoder(dict[str, float])
    rows = map(decoder.decode, lists[start:count])
    own = np.array(echo.token_logprobs[start:count], float)
    return _tabulate(rows, echo.tokens[start:count], own, width)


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
    entries: Iterator[dict[Any, Any]],
    own_names: Sequence[Any],
    own_logprobs: np.ndarray | None,
    width: int,
) -> Read:
    rows = LogprobTable.empty(len(own_names), width + 1)
    places: dict[Any, int] = {}
    try:
        for at, row in enumerate(entries):
            if not 0 < len(row) <= width + 1:
                raise Unusable(
                    f"lists {len(row)} entries where {width} were asked for."
                )
            rows.ids[at, : len(row)] = [places.setdefault(n, len(places)) for n in row]
            rows.logprobs[at, : len(row)] = list(row.values())
            rows.token[at] = row.get(own_names[at], np.nan)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Unusable(f"gave logprobs that are unreadable: {error}.") from None
    if own_logprobs is not None:
        # Tokens with one text share an entry. SGLang keeps the least likely, so such a
        # list may lack any of the likeliest, and is left out.
        counts = (rows.ids >= 0).sum(1)
        is_merged = counts < min(width, np.median(counts))
        rows.ids[is_merged], rows.logprobs[is_merged] = -1, -np.inf
        if (rows.token < own_logprobs - _ROUNDING)[~is_merged].any():
            raise Unusable("gave one token two logprobs.")
        rows = rows._replace(token=own_logprobs)
    _check_numbers(rows)
    own = np.array([places.get(name, -2) for name in own_names], int)
    return Read(_in_order(rows, own, width), list(places))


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
