# SPDX-License-Identifier: Apache-2.0
"""Runs an answer's tokens through the executor's detokenizer and stop rules."""

import copy

from vllm.entrypoints.openai.validation.rendered import Detokenized, Rendered
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.utils import check_sequence_repetition
from vllm.v1.engine.detokenizer import (
    BaseIncrementalDetokenizer,
    FastIncrementalDetokenizer,
    IncrementalDetokenizer,
)

_MAX_HELD_CHARACTERS = 2048


def detokenize(rendered: Rendered, tokens: list[int]) -> Detokenized:
    params = rendered.resolved_params
    stop_ids = {params.eos_token_id, *(params.stop_token_ids or ())}
    tokenizer = rendered.engine.renderer.tokenizer if params.detokenize else None
    detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, rendered.resolved)
    # With no rule that reads the text, only a stop id or the last token can end it.
    skipped = 0
    if not params.stop and params.repetition_detection is None:
        stops = map(tokens.index, set(tokens).intersection(stop_ids))
        skipped = min(stops, default=len(tokens) - 1)
    texts = _decode_each(detokenizer, tokens[:skipped])
    seen = tokens[: len(texts)]
    reason = None
    for token in tokens[len(texts) :]:
        seen.append(token)
        if detokenizer.update([token], token in stop_ids) or token in stop_ids:
            reason = "stop"
        elif (
            params.repetition_detection is not None
            and len(seen) >= params.min_tokens
            and check_sequence_repetition(seen, params.repetition_detection)
        ):
            reason = "repetition"
        finished = reason is not None or len(seen) == len(tokens)
        texts.append(_take_text(detokenizer, finished))
        if finished:
            break
    return Detokenized(seen, texts, reason)


def token_texts(rendered: Rendered, tokens: list[int]) -> list[str]:
    """Each token's text, for display. A split character goes to its last token."""
    request = copy.copy(rendered.resolved)
    request.sampling_params = SamplingParams(skip_special_tokens=False)
    detokenizer = IncrementalDetokenizer.from_new_request(
        rendered.engine.renderer.tokenizer, request
    )
    texts = _decode_each(detokenizer, tokens)
    for token in tokens[len(texts) :]:
        detokenizer.update([token], stop_terminated=False)
        texts.append(_take_text(detokenizer, finished=False))
    return texts


def _decode_each(detokenizer: IncrementalDetokenizer, tokens: list[int]) -> list[str]:
    """Their texts, or none if this detokenizer needs `update` to track the tokens."""
    if not isinstance(detokenizer, FastIncrementalDetokenizer):
        return []
    return list(map(detokenizer.decode_next, tokens))


def _take_text(detokenizer: IncrementalDetokenizer, finished: bool) -> str:
    text = detokenizer.get_next_output_text(finished, delta=True)
    # It copies all its text for each token, which takes quadratic time.
    if (
        isinstance(detokenizer, BaseIncrementalDetokenizer)
        and len(detokenizer.output_text) > _MAX_HELD_CHARACTERS
    ):
        needed = max(map(len, detokenizer.stop), default=0)
        spent = max(len(detokenizer.output_text) - needed, 0)
        detokenizer.output_text = detokenizer.output_text[spent:]
        detokenizer._last_output_text_offset -= spent
    return text
