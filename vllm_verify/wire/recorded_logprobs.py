# SPDX-License-Identifier: Apache-2.0
"""Reads a validator's recorded replay. It is trusted, so a flaw raises BadRequest."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np

from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.logprobs import (
    ID_PREFIX,
    LOGPROB_FLOOR,
    LogprobTable,
    positions_of,
    top_entries,
)
from vllm_verify.wire.request import Job
from vllm_verify.wire.reshaping import reshape
from vllm_verify.wire.shapes import Json, column, member, read_count
from vllm_verify.wire.stored import unwrap

# Entries past these are left unread. They would add little power.
MAX_ENTRIES = 20

_FORM = (
    "Each position needs a `token` and `top_logprobs`, with tokens written as ids, "
    'such as "791" or "token_id:791", and logprobs as numbers.'
)


@dataclass(frozen=True)
class RecordedLogprobs:
    tokens: np.ndarray
    table: LogprobTable
    """As recorded, with -9999 for a token that was cut."""
    prompt: list[int] | None
    prompt_length: int | None

    def along(self, tokens: list[int]) -> LogprobTable | None:
        """None if it is of other tokens. It may go on past them, since Gonka's engine
        appends the end token."""
        if self.tokens[: len(tokens)].tolist() != tokens:
            return None
        return LogprobTable(*(column[: len(tokens)] for column in self.table))


def read_recorded_logprobs(job: Job, reference: Any) -> RecordedLogprobs:
    """That of the job's own choice."""
    if isinstance(reference, RecordedLogprobs):
        return reference
    try:
        stored = unwrap(reference, FieldScan())
        if _is_positions(stored):
            return _read(stored, [])
        if job.request.n > 1:
            stored = reshape(replace(job, response=stored))[job.request.choice]
            stored = stored.response
        chunks = stored if isinstance(stored, list) else [stored]
        choices = (c for chunk in chunks for c in member(chunk, "choices", list))
        return _read([p for choice in choices for p in positions_of(choice)], chunks)
    except BadRequest:
        raise
    except CheckFailed as failure:
        problem = failure.detail
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        problem = _FORM
    raise BadRequest(f"`reference` is not a recorded replay. {problem}")


def _is_positions(stored: Any) -> bool:
    return isinstance(stored, list) and bool(stored) and "token" in stored[0]


def _read(positions: list[Json], chunks: list[Json]) -> RecordedLogprobs:
    entries, counts = top_entries(positions, MAX_ENTRIES)
    if not entries:
        raise BadRequest("`reference` has no `top_logprobs`. " + _FORM)
    logprobs = _logprobs([entry["logprob"] for entry in entries])
    if np.isnan(logprobs).any():
        raise ValueError
    table, tokens = (
        LogprobTable.of(counts, token_ids_of(entries), logprobs),
        token_ids_of(positions),
    )
    own = _logprobs([position.get("logprob") for position in positions])
    listed = np.where(table.ids == tokens[:, None], table.logprobs, np.nan)
    table.token[:] = np.where(np.isnan(own), np.fmax.reduce(listed, 1), own)
    return RecordedLogprobs(tokens, table, *_prompt(chunks))


def token_ids_of(entries: list[Json]) -> np.ndarray:
    names = list(map(itemgetter("token"), entries))
    if set(map(type, names)) != {str} or ID_PREFIX in "".join(names):
        names = [str(name).replace(ID_PREFIX, "") for name in names]
    ids = np.array(names, dtype=np.int64)
    if not 0 <= ids.min() <= ids.max() < 2**32:
        raise ValueError
    return ids


def _logprobs(values: list[Any]) -> np.ndarray:
    logprobs = np.array(values, dtype=float).reshape(len(values))
    if (logprobs > 1e-3).any():
        raise BadRequest("`reference` has a logprob above 0. It cannot hold logits.")
    return logprobs.clip(min=LOGPROB_FLOOR)


def _prompt(chunks: list[Json]) -> tuple[list[int] | None, int | None]:
    for ids in filter(None, column(chunks, "prompt_token_ids")):
        return np.array(ids, dtype=np.int64).reshape(len(ids)).tolist(), len(ids)
    usages = column(chunks, "usage")
    return None, read_count(usages[-1], "prompt_tokens") if usages else None
