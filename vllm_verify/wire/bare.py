# SPDX-License-Identifier: Apache-2.0
"""An answer with no artifact: what any chat completion has, and maybe its tokens."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, cast

from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.choices import (
    Answer,
    incomplete,
    note_text_after_finish,
    only_choice,
    read_last_usage,
)
from vllm_verify.wire.document import MAX_POSITIONS, check_limit
from vllm_verify.wire.extras import Extras, prompt_ids, read_extras
from vllm_verify.wire.fields import CHUNK, COMPLETION, FieldScan
from vllm_verify.wire.logprobs import (
    Logprobs,
    completion_positions_of,
    positions_of,
    read_logprobs,
)
from vllm_verify.wire.message import UNBOUND_FIELDS, join_deltas
from vllm_verify.wire.other_ids import answer_ids, prompt_ids_in
from vllm_verify.wire.shapes import Json, column, malformed, member
from vllm_verify.wire.stored import unwrap
from vllm_verify.wire.unknown_fields import EMPTY

# Every engine has its own words, such as `max_length` and `model_length`.
_CUT_SHORT = re.compile("length|max|limit|window|truncat", re.IGNORECASE)
_NO_LOGPROBS = Logprobs([], [], [], [])


@dataclass(frozen=True)
class BareAnswer(Answer):
    token_ids: list[int]
    logprobs: Logprobs
    prompt_token_ids: list[list[int | None]]
    """Each list of them."""
    has_artifact: bool
    completion_logprobs: Logprobs | None = None
    """Those of /v1/completions. The digest leaves them out."""
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    """As `usage` has those two. The digest leaves them out too."""
    other_ids: list[int] = field(default_factory=list)
    """What seem to be its ids, under another engine's name. The digest leaves them
    out, and they are believed only if they spell the message."""
    logprobs_by_id: Logprobs | None = None
    """The lists that go with those."""

    @property
    def is_cut(self) -> bool:
        """By a limit on its tokens."""
        return bool(_CUT_SHORT.search(self.finish_reason))


def read_bare_answer(response: Any) -> BareAnswer:
    """Read a chat completion or a stream, in any stored form, or raise CheckFailed."""
    scan = FieldScan(is_foreign=True)
    response = unwrap(response, scan)
    is_stream = isinstance(response, list)
    chunks = response if is_stream else [response]
    scan.add(chunks, CHUNK if is_stream else COMPLETION)
    choices = [choice for choice in map(only_choice, chunks) if choice is not None]
    counts = (len(chunks), len(choices)) if is_stream else None

    reasons = [member(choice, "finish_reason", str) for choice in choices]
    if not (finish_reason := next(filter(None, reasons), "")):
        problem = incomplete if is_stream else malformed
        raise problem("The response has no `finish_reason`.")
    end = reasons.index(finish_reason) + 1
    part = "delta" if is_stream else "message"
    choices = [c | {part: _readable(member(c, part, dict), scan)} for c in choices]
    note_text_after_finish(choices[end:], finish_reason, scan)
    choices = choices[:end]
    message = join_deltas(column(choices, part), is_stream)
    scan.hold_to(message)

    usages = column(chunks, "usage")
    usage = read_last_usage(usages, scan) if usages else None
    positions, tables = [], []
    if "choices.logprobs" in scan.unchecked:
        with suppress(CheckFailed):
            positions = list(map(positions_of, choices))
        tables = [each for c in choices for each in completion_positions_of(c)]
    listed = list(chain.from_iterable(positions))
    logprobs, by_id = (_logprobs(listed, message.content, b) for b in (False, True))
    extras = read_extras(scan, None, message.reasoning, counts)
    other_ids = [] if extras.token_ids else answer_ids(choices)
    return BareAnswer(
        message,
        finish_reason,
        usage,
        chunk_sizes=_chunk_sizes(choices, positions) if is_stream else None,
        extras=extras,
        token_ids=_token_ids(extras),
        logprobs=logprobs,
        prompt_token_ids=[
            *prompt_ids(scan.compared),
            *prompt_ids_in(choices),
        ],
        has_artifact=bool(column(choices, "artifact")),
        completion_logprobs=_logprobs(tables, message.content) if tables else None,
        reasoning_tokens=_detail(
            usages, "completion_tokens_details", "reasoning_tokens"
        ),
        cached_tokens=_detail(usages, "prompt_tokens_details", "cached_tokens"),
        other_ids=other_ids or cast(list[int], by_id.tokens),
        logprobs_by_id=by_id,
    )


def _readable(delta: Json, scan: FieldScan) -> Json:
    """A field that is added to a message must not keep it from being measured."""
    delta = with_flat_content(delta)
    if delta.keys() <= {"role", "content"}:
        return delta
    for name in UNBOUND_FIELDS:
        if delta.get(name) not in EMPTY:
            scan.anomalies.append(f"The message has `{name}`, which no tokens produce.")
    # `read_extras` compares the two names of the reasoning.
    second = ["reasoning_content"] if delta.get("reasoning") else []
    return delta | dict.fromkeys([*UNBOUND_FIELDS, *second])


def _logprobs(positions: list[Any], content: str, by_id: bool = False) -> Logprobs:
    """Those that cannot be read stay `unchecked`, as if there were none."""
    try:
        return read_logprobs(positions, content, by_id)
    except CheckFailed:
        return _NO_LOGPROBS


def _detail(usages: list[Any], group: str, name: str) -> int:
    details = usages[-1].get(group) if usages else None
    count = details.get(name) if isinstance(details, dict) else None
    return max(count, 0) if isinstance(count, int) else 0


def _token_ids(extras: Extras) -> list[int]:
    ids = extras.token_ids[0][1] if extras.token_ids else []
    check_limit(len(ids), MAX_POSITIONS, "positions")
    tokens = cast(list[int], ids)
    if None in ids or (ids and not 0 <= min(tokens) <= max(tokens) < 2**32):
        raise CheckFailed(Reason.MALFORMED_EVIDENCE, "`token_ids` must list token ids.")
    return tokens


def _chunk_sizes(choices: list[Json], positions: list[list[Any]]) -> tuple[int, ...]:
    return tuple(map(len, column(choices, "token_ids") or positions))


def with_flat_content(delta: Json) -> Json:
    """Some engines give `content` as a list of text parts."""
    if not isinstance(parts := delta.get("content"), list):
        return delta
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        raise malformed("`content` has a part that is not text.")
    return delta | {"content": "".join(member(part, "text", str) for part in parts)}
