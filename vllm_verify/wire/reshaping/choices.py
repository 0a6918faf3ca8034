# SPDX-License-Identifier: Apache-2.0
"""A chat response with `n` choices, as `n` responses."""

from collections.abc import Sequence
from typing import Any

from vllm_verify.verdicts import Draw
from vllm_verify.wire.choices import artifact_holder, incomplete, read_usage
from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.logprobs import positions_of
from vllm_verify.wire.shapes import Json, malformed, member, read_count


def split_choices(response: Any, n: int, draw: Draw, scan: FieldScan) -> list[Any]:
    is_stream = isinstance(response, list)
    chunks = [
        scan.copy_of(chunk, "A response or chunk")
        for chunk in (response if is_stream else [response])
    ]
    billing = [chunk for chunk in chunks if chunk.get("usage") is not None]
    usages = [chunk.pop("usage") for chunk in billing]
    if len(usages) > 1:
        scan.unchecked.add("earlier_usage")

    parts: list[list[Json]] = [[] for _ in range(n)]
    for chunk in chunks:
        choices = member(chunk, "choices", list)
        for value in choices:
            choice = scan.copy_of(value, "A choice")
            if (index := read_count(choice, "index")) >= n:
                raise malformed(f"A choice's `index` is not below `n`, which is {n}.")
            parts[index].append(chunk | {"choices": [choice | {"index": 0}]})
        if not choices:
            parts[0].append(chunk)
    if is_stream and not all(parts):
        raise incomplete("The stream lacks a choice.")
    if not is_stream and any(len(part) != 1 for part in parts):
        raise malformed(f"The response does not have each of its {n} choices once.")

    counts = [sum(_count(chunk, draw) for chunk in part) for part in parts]
    if usages and (draw is Draw.CONTRACT or all(counts)):
        for part, usage in zip(parts, _shares(usages[-1], counts, scan), strict=True):
            part[-1] = part[-1] | {"usage": usage}
    elif usages:
        scan.unchecked.add("usage")
    return parts if is_stream else [part[0] for part in parts]


def _shares(value: Any, counts: list[int], scan: FieldScan) -> list[Json]:
    """Each choice is billed for what the others do not explain."""
    usage, fields = read_usage(value), scan.copy_of(value, "`usage`")
    others = [sum(counts) - count for count in counts]
    return [
        fields
        | {
            "completion_tokens": max(usage.completion_tokens - count, 0),
            "total_tokens": max(usage.total_tokens - count, 0),
        }
        for count in others
    ]


def _count(chunk: Json, draw: Draw) -> int:
    """Of the tokens that it reports. Its reader will say if it is malformed."""
    for choice in member(chunk, "choices", list):
        if draw is not Draw.CONTRACT:
            return len(member(choice, "token_ids", list) or positions_of(choice))
        piece = artifact_holder(choice).get("artifact")
        positions = piece.get("positions") if isinstance(piece, dict) else None
        if isinstance(positions, Sequence) and not isinstance(positions, str):
            return len(positions)
    return 0
