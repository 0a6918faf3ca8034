# SPDX-License-Identifier: Apache-2.0
"""A replay that a validator has already recorded, as the reference. It needs no model,
tokenizer or server."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from vllm_verify.references import Reference, Rendering
from vllm_verify.references.logprob_modes import (
    PROCESSED,
    inferred_defaults,
    possible_modes,
)
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.measurements import Filters
from vllm_verify.verdicts import BadRequest, CheckFailed, Reason
from vllm_verify.wire.bare import read_bare_answer
from vllm_verify.wire.logprobs import LogprobTable
from vllm_verify.wire.recorded_logprobs import RecordedLogprobs, read_recorded_logprobs
from vllm_verify.wire.request import Job


class RecordedReference(Reference):
    async def render(self, job: Job, request: dict[str, Any]) -> Rendering:
        replay = await asyncio.to_thread(read_recorded_logprobs, job, job.reference)
        table, stated = replay.table, job.request.sampling
        first, *others = (
            RecordedRendering(
                prompt=replay.prompt,
                prompt_length=replay.prompt_length,
                defaults=inferred_defaults(table, stated) if mode == PROCESSED else {},
                job=job,
                replay=replay,
                mode=mode,
            )
            for mode in possible_modes(table, request, stated)
        )
        return replace(first, other_readings=others)


@dataclass(kw_only=True)
class RecordedRendering(Rendering):
    job: Job
    replay: RecordedLogprobs
    mode: str

    async def score(self, tokens: list[int], listed: np.ndarray) -> Lists:
        if (table := self.replay.along(tokens)) is None:
            self._refuse(tokens)
        ids = _ranked_ids(table, np.array(tokens))
        if (ids < 0).all(1).any() and (table.ids[:, 1:] < 0).all():
            detail = "The replay lists no rival of any token. Record `top_logprobs: 5`."
            raise CheckFailed(Reason.REFERENCE_FAILED, detail)
        lists = table._replace(ids=ids)
        if self.mode != PROCESSED:
            return Lists.of_raw(*lists)
        filters = Filters.of({**self.defaults, **self.job.request.sampling})
        return Lists.of_processed(*lists, filters)

    def _refuse(self, tokens: list[int]) -> NoReturn:
        # A node replays the tokens of `logprobs`, whatever `token_ids` say.
        listed: Any = read_bare_answer(self.job.response).logprobs.tokens
        if listed and self.replay.along(listed):
            detail = "`token_ids` are not the tokens of `logprobs`."
            raise CheckFailed(Reason.MALFORMED_EVIDENCE, detail)
        replayed = self.replay.tokens.tolist()
        pairs = enumerate(zip(replayed, tokens, strict=False))
        first = next((i for i, (ours, theirs) in pairs if ours != theirs), None)
        sign = f"they differ at position {first}"
        if first is None:
            sign = f"it has {len(replayed)} tokens, and the answer {len(tokens)}"
        raise BadRequest(
            f"`reference` is not a replay of this answer's tokens: {sign}."
        )


def _ranked_ids(table: LogprobTable, tokens: np.ndarray) -> np.ndarray:
    """vLLM lists the token whatever its rank, in place of the last entry. It stays in
    the list only if no token that is left out can be likelier."""
    is_token = table.ids == tokens[:, None]
    last = np.where(is_token | (table.ids < 0), np.inf, table.logprobs).min(1)
    own, rest = table.token, 1 - np.exp(table.logprobs).sum(1)
    is_ranked = (own >= last) | (np.exp(own) >= rest)
    return np.where(is_token & ~is_ranked[:, None], -1, table.ids)
