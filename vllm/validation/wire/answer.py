# SPDX-License-Identifier: Apache-2.0
"""The untrusted half of a validation: a response, or its chunks, in one shape."""

from dataclasses import dataclass
from typing import Any

from vllm.validation.wire.artifact import Artifact, read_artifact
from vllm.validation.wire.positions import (
    PackedPositions,
    decode_packed,
    join_positions,
)
from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.choices import (
    Answer,
    Usage,
    artifact_holder,
    incomplete,
    note_text_after_finish,
    only_choice,
    read_last_usage,
    read_usage,
)
from vllm_verify.wire.extras import read_extras
from vllm_verify.wire.fields import CHUNK, COMPLETION, FieldScan
from vllm_verify.wire.message import join_deltas
from vllm_verify.wire.request import as_integer
from vllm_verify.wire.shapes import Json, check_object, column, malformed, member
from vllm_verify.wire.stored import unwrap


@dataclass(frozen=True)
class ContractAnswer(Answer):
    usage: Usage
    artifact: Artifact


class NoWholeArtifact(CheckFailed):
    """A client that joins a stream keeps the first piece of its artifact at most."""

    def __init__(self, detail: str, looks_joined: bool) -> None:
        super().__init__(Reason.MISSING_EVIDENCE, detail)
        self.looks_joined = looks_joined


def read_answer(response: Any) -> ContractAnswer:
    """Read a chat completion or a stream, in any stored form, or raise CheckFailed."""
    scan = FieldScan()
    response = unwrap(response, scan, decode=decode_packed)
    if isinstance(response, list):
        scan.add(response, CHUNK)
        return _read_stream(response, scan)
    scan.add([response], COMPLETION)
    return _read_whole(response, scan)


def _read_whole(response: Any, scan: FieldScan) -> ContractAnswer:
    choice = only_choice(response)
    if choice is None:
        raise malformed("The response has no choice.")
    evidence = artifact_holder(choice)
    if evidence.get("artifact") is None:
        # The openai client's stream helper adds `parsed`.
        is_parsed = isinstance(text := choice.get("message"), dict) and "parsed" in text
        raise NoWholeArtifact("The response has no artifact.", is_parsed)
    artifact = read_artifact(evidence["artifact"])
    if evidence.get("artifact_offset") is not None and (
        response.get("usage") is None
        or read_usage(response["usage"]).completion_tokens > len(artifact.positions)
    ):
        raise NoWholeArtifact("The response has only a piece of an artifact.", True)
    finish_reason = member(choice, "finish_reason", str)
    if not finish_reason:
        raise malformed("The response has no `finish_reason`.")
    message = join_deltas([member(choice, "message", dict)], indexed=False)
    usage = read_usage(response.get("usage"))
    extras = read_extras(scan, artifact, message.reasoning, None)
    return ContractAnswer(message, finish_reason, usage, None, extras, artifact)


def _read_stream(chunks: list[Any], scan: FieldScan) -> ContractAnswer:
    choices = [choice for choice in map(only_choice, chunks) if choice is not None]
    header, finish_reason, piece, prompt = None, "", None, None
    deltas, pieces, count = [], [], 0
    sizes: list[int] = []
    for choice in choices:
        if choice.get("finish_reason") is not None:
            finish_reason = member(choice, "finish_reason", str)
        deltas.append(member(choice, "delta", dict))
        evidence = artifact_holder(choice)
        if (piece := evidence.get("artifact")) is not None:
            check_object(piece, "A piece of the artifact")
            offset = evidence.get("artifact_offset")
            in_place = offset is None or (offset == count and type(offset) is not bool)
            has_header = piece.get("contract_version") is not None
            if not in_place or has_header != (header is None):
                raise incomplete("A chunk is missing, repeated or out of order.")
            header, prompt = header or piece, piece.get("prompt_tokens")
            positions = piece.get("positions")
            if type(positions) is not PackedPositions:
                positions = member(piece, "positions", list)
            pieces.append(positions)
            size = len(positions)
            sizes += _steps(piece["steps"], size) if "steps" in piece else (size,)
            count += size
        if finish_reason:
            break
    else:
        raise incomplete("The stream ends without a `finish_reason`.")

    _check_padding(choices[len(deltas) :], finish_reason, scan)
    artifact = read_artifact(header and {**header, "positions": join_positions(pieces)})
    usages = column(chunks, "usage")
    if not usages and prompt is not None:
        usages = [{"prompt_tokens": prompt, "completion_tokens": count}]
    usage = read_last_usage(usages, scan)
    # Without a piece in the last chunk, no offset would show that one was lost.
    if piece is None and usage.completion_tokens > count:
        raise incomplete("The stream's last positions are missing.")
    message = join_deltas(deltas)
    counts = len(chunks), len(choices)
    extras = read_extras(scan, artifact, message.reasoning, counts)
    return ContractAnswer(message, finish_reason, usage, tuple(sizes), extras, artifact)


def _check_padding(choices: list[Json], finish_reason: str, scan: FieldScan) -> None:
    """After the finish, a gateway may put an empty choice in the chunk of usage."""
    if any(artifact_holder(choice).get("artifact") is not None for choice in choices):
        raise incomplete("A chunk follows the one that ends the stream.")
    note_text_after_finish(choices, finish_reason, scan)


def _steps(steps: Any, count: int) -> list[int]:
    """A hint for the parsers, so one that does not add up is ignored."""
    if not isinstance(steps, list):
        return [count]
    sizes = [max(as_integer(step) or 0, 0) for step in steps]
    return sizes if sum(sizes) == count else [count]
