# SPDX-License-Identifier: Apache-2.0
"""Reads a response's choice and its `usage`, with an artifact or without."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.extras import Extras
from vllm_verify.wire.fields import MOVED, FieldScan
from vllm_verify.wire.message import Message, join_deltas
from vllm_verify.wire.request import as_integer
from vllm_verify.wire.shapes import (
    Json,
    check_object,
    column,
    malformed,
    member,
    read_count,
)


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(frozen=True)
class Answer:
    """What a client was given, with an artifact or without."""

    message: Message
    finish_reason: str
    usage: Usage | None
    chunk_sizes: tuple[int, ...] | None
    """For a stream, how many tokens each chunk reports. The digest leaves this out, so
    a verdict of fraud must not rest on it."""
    extras: Extras
    """The digest leaves these out too."""


def note_text_after_finish(
    choices: list[Json], finish_reason: str, scan: FieldScan
) -> None:
    """Of the choices that follow the one which ends a stream."""
    reasons = {member(choice, "finish_reason", str) for choice in choices}
    message = join_deltas([member(choice, "delta", dict) for choice in choices])
    if any(message) or reasons - {"", finish_reason}:
        scan.anomalies.append("The message goes on after its `finish_reason`.")


def only_choice(response: Any) -> Json | None:
    check_object(response, "A response or chunk")
    choices = member(response, "choices", list)
    if len(choices) > 1:
        raise malformed("`choices` must hold one object.")
    if not choices:
        return None
    check_object(choices[0], "A choice")
    return choices[0]


def artifact_holder(choice: Json) -> Json:
    """The object that has the choice's `artifact` and `artifact_offset`."""
    if choice.get("artifact") is None and isinstance(choice.get(MOVED), dict):
        return choice[MOVED]
    return choice


def read_last_usage(usages: list[Any], scan: FieldScan) -> Usage:
    if not usages:
        raise incomplete("The stream has no chunk with `usage`.")
    last = read_usage(usages[-1])
    earlier = [usage for usage in usages[:-1] if isinstance(usage, dict)]
    for name, final in last._asdict().items():
        for count in set(map(as_integer, column(earlier, name))) - {final}:
            if count is not None and 0 <= count < final:
                scan.unchecked.add("earlier_usage")
            else:
                scan.anomalies.append("An earlier `usage` claims more than the last.")
    return last


def read_usage(usage: Any) -> Usage:
    check_object(usage, "`usage`")
    prompt, completion = (read_count(usage, name) for name in Usage._fields[:2])
    if usage.get("total_tokens") is None:
        return Usage(prompt, completion, prompt + completion)
    return Usage(prompt, completion, read_count(usage, "total_tokens"))


def incomplete(detail: str) -> CheckFailed:
    return CheckFailed(Reason.INCOMPLETE_STREAM, detail)
