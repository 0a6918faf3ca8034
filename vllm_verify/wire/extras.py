# SPDX-License-Identifier: Apache-2.0
"""Holds what a client reads beside the message, and the digest leaves out, to the
answer. A gateway may have written it, so a disagreement is a doubt and not fraud."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from vllm_verify.wire.fields import MOVED, FieldScan
from vllm_verify.wire.request import as_integer


@dataclass(frozen=True)
class Extras:
    anomalies: tuple[str, ...] = ()
    """Why a client may have been given something else than what was checked."""
    unchecked: frozenset[str] = frozenset()
    roles: frozenset[str] = frozenset()
    token_ids: tuple[tuple[str, list[int | None]], ...] = ()
    """Each list of them, with its path."""
    models: frozenset[str] = frozenset()

    def held_to(
        self, roles: frozenset[str], read_tokens: Callable[[], list[int]]
    ) -> "Extras":
        """The checks that need the request, or positions that are well formed."""
        anomalies, unchecked = list(self.anomalies), set(self.unchecked)
        if self.roles - roles:
            anomalies.append(
                "The message has another `role` than the request calls for."
            )
        for path, ids in self.token_ids:
            if ids == (tokens := read_tokens()):
                continue
            # Hidden reasoning leaves gaps, and so do the chunks that a gateway drops.
            remaining = iter(tokens)
            if all(any(token == other for other in remaining) for token in ids):
                unchecked.add(path)
            else:
                anomalies.append("`token_ids` are not the artifact's tokens.")
        return replace(self, anomalies=tuple(anomalies), unchecked=frozenset(unchecked))


def read_extras(
    scan: FieldScan, artifact: Any, reasoning: str, stream: tuple[int, int] | None
) -> Extras:
    """`artifact` may be None. `stream` counts its chunks, and their choices."""
    found = scan.compared
    anomalies = [
        *scan.anomalies,
        *_labels(found, stream),
        *_tool_calls(found, stream is not None, scan.is_foreign),
        *_reasoning(found, reasoning),
        *(_prompt(found, artifact.prompt_sha256) if artifact else ()),
    ]
    unchecked = set(scan.unchecked)
    # vLLM answers with the first of its names, and a gateway with its own alias.
    if not _all_are(found.get("model", []), artifact.model if artifact else ""):
        unchecked.add("model")
    roles = found.get("choices.message.role", [])
    if set(map(type, roles)) - {str}:
        anomalies.append("`role` is not a string.")
        roles = []
    token_ids = (
        (path, ids)
        for path in ("choices.token_ids", f"choices.{MOVED}.token_ids")
        if (ids := _ids(found.get(path, [])))
    )
    return Extras(
        tuple(anomalies),
        frozenset(unchecked),
        frozenset(roles) - {""},
        tuple(token_ids),
        frozenset(map(str, found.get("model", []))),
    )


def _labels(
    found: dict[str, list[Any]], stream: tuple[int, int] | None
) -> Iterator[str]:
    """The openai client's stream helper passes over a chunk with another `object` or
    `index`, or with none. A store may have dropped them all, though."""
    chunks, choices = stream or (1, 1)
    kinds, indexes = found.get("object", []), found.get("choices.index", [])
    kind = "chat.completion.chunk" if stream else "chat.completion"
    if kinds and kinds.count(kind) != chunks:
        yield f"`object` is not `{kind}` throughout."
    if indexes and (indexes.count(0) != choices or bool in map(type, indexes)):
        yield "The choice's `index` is not 0 throughout."


def _tool_calls(
    found: dict[str, list[Any]], is_stream: bool, is_foreign: bool
) -> Iterator[str]:
    if not _all_are(found.get("choices.message.tool_calls.type", []), "function"):
        yield "A tool call's `type` is not `function`."
    if is_foreign and not is_stream:  # There a client has no use for an index.
        return
    # A client takes the index for a place in its list of calls.
    count = 0
    for value in found.get("choices.message.tool_calls.index", []):
        index = as_integer(value)
        if index is None or index > count or (index != count and not is_stream):
            yield "A tool call's `index` is out of turn."
            return
        count += index == count


def _reasoning(found: dict[str, list[Any]], reasoning: str) -> Iterator[str]:
    """A client reads one of its names, so each must hold all of it, or nothing."""
    for place in "choices.message", f"choices.message.{MOVED}":
        for name in "reasoning", "reasoning_content":
            texts = found.get(f"{place}.{name}", [])
            if set(map(type, texts)) - {str} or "".join(texts) not in ("", reasoning):
                yield f"`{place}.{name}` is not the whole reasoning."


def prompt_ids(found: dict[str, list[Any]]) -> Iterator[list[int | None]]:
    """Each list of them that the response has."""
    for path in "prompt_token_ids", f"{MOVED}.prompt_token_ids":
        yield from filter(None, (_ids([value]) for value in found.get(path, [])))


def _prompt(found: dict[str, list[Any]], sha256: str) -> Iterator[str]:
    if not all(_has_hash(ids, sha256) for ids in prompt_ids(found)):
        yield "`prompt_token_ids` are not the artifact's prompt."


def _has_hash(ids: list[int | None], sha256: str) -> bool:
    if not all(token is not None and 0 <= token < 2**32 for token in ids):
        return False
    return hashlib.sha256(np.array(ids, ">u4").tobytes()).hexdigest() == sha256


def _ids(lists: list[Any]) -> list[int | None]:
    """Joined, with None for whatever is no integer."""
    if set(map(type, lists)) - {list}:
        return [None]
    ids = list(chain.from_iterable(lists))
    return list(map(as_integer, ids)) if set(map(type, ids)) - {int} else ids


def _all_are(values: list[Any], text: str) -> bool:
    return values.count(text) == len(values)
