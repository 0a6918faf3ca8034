# SPDX-License-Identifier: Apache-2.0
"""A replay that a validator has already recorded, as the reference. It needs no model,
tokenizer or server."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vllm_verify.references import Reference, Rendering
from vllm_verify.scores.arrays import LOGPROB_FLOOR
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.measurements import Filters
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.replay import Replay, read_replay
from vllm_verify.wire.request import Case


class RecordedReference(Reference):
    async def render(self, case: Case, request: dict[str, Any]) -> Rendering:
        replay = read_replay(case, case.reference)  # type: ignore[attr-defined]
        mode, sampling = request.get("logprobs_mode"), case.request.sampling
        is_cut = (replay.logprobs == LOGPROB_FLOOR).any()
        return RecordedRendering(
            prompt=replay.prompt,
            prompt_length=replay.prompt_length,
            vocabulary=None,
            replay=replay,
            is_processed=is_cut or mode == "processed_logprobs",
            filters=Filters(
                sampling.get("temperature", 1),
                sampling.get("top_p", 1),
                int(sampling.get("top_k", 0)),
                sampling.get("min_p", 0),
            ),
        )


@dataclass(kw_only=True)
class RecordedRendering(Rendering):
    replay: Replay
    is_processed: bool
    filters: Filters

    async def score(self, tokens: list[int], listed: np.ndarray) -> Lists:
        replay = self.replay
        _check_tokens(replay.tokens.tolist(), tokens)
        lists = _ranked_ids(replay), replay.logprobs, replay.token_logprobs
        if not self.is_processed:
            return Lists.of_raw(*lists)
        # The model's own defaults may have cut any share.
        filters = replace(self.filters, top_k=self.filters.top_k or self.vocab_size)
        return Lists.of_processed(*lists, filters)


def _check_tokens(replayed: list[int], tokens: list[int]) -> None:
    if replayed == tokens:
        return
    pairs = enumerate(zip(replayed, tokens, strict=False))
    first = next((i for i, (ours, theirs) in pairs if ours != theirs), None)
    sign = f"they differ at position {first}"
    if first is None:
        sign = f"it has {len(replayed)} tokens, and the answer {len(tokens)}"
    raise BadRequest(f"`reference` is not a replay of this answer's tokens: {sign}.")


def _ranked_ids(replay: Replay) -> np.ndarray:
    """vLLM lists the token whatever its rank, in place of the last entry. It stays in
    the list only if no token that is left out can be likelier."""
    is_token = replay.ids == replay.tokens[:, None]
    last = np.where(is_token | (replay.ids < 0), np.inf, replay.logprobs).min(1)
    own, rest = replay.token_logprobs, 1 - np.exp(replay.logprobs).sum(1)
    is_ranked = (own >= last) | (np.exp(own) >= rest)
    return np.where(is_token & ~is_ranked[:, None], -1, replay.ids)
