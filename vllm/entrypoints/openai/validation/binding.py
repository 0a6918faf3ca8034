# SPDX-License-Identifier: Apache-2.0
"""Checks that the delivered text and finish reason follow from the tokens.

The tokens go through the same detokenizer and parsers that an executor uses.
"""

import copy
from contextlib import suppress
from dataclasses import replace

from vllm.entrypoints.openai.validation.adapter import Rendered, Retelling
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.utils import check_sequence_repetition
from vllm.v1.engine.detokenizer import (
    BaseIncrementalDetokenizer,
    FastIncrementalDetokenizer,
    IncrementalDetokenizer,
)
from vllm.validation.verdicts import Finding, Reason
from vllm.validation.wire.answer import Answer, Message

_MAX_HELD_CHARACTERS = 2048


def retell(rendered: Rendered, tokens: list[int]) -> Retelling:
    params = rendered.resolved_params
    stop_ids = {params.eos_token_id, *(params.stop_token_ids or ())}
    detokenizer = IncrementalDetokenizer.from_new_request(
        rendered.engine.renderer.tokenizer, rendered.resolved
    )
    # With no rule that reads the text, only a stop id or the last token can end it.
    skipped = 0
    if not params.stop and params.repetition_detection is None:
        stops = (tokens.index(token) for token in stop_ids.intersection(tokens))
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
    return Retelling(seen, texts, reason)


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


def check_binding(rendered: Rendered, answer: Answer, tokens: list[int]) -> None:
    if answer.usage.prompt_tokens != len(rendered.prompt_token_ids):
        raise Finding(
            Reason.USAGE_MISMATCH,
            f"`usage` claims {answer.usage.prompt_tokens} prompt tokens, "
            f"but the prompt has {len(rendered.prompt_token_ids)}.",
        )
    retelling = retell(rendered, tokens)
    if (count := len(retelling.tokens)) < len(tokens):
        raise Finding(
            Reason.FINISH_MISMATCH,
            f"The answer goes on past position {count - 1}, which ends it.",
        )
    if answer.finish_reason == "abort":
        raise Finding(Reason.INCOMPLETE_STREAM, "The executor aborted the request.")
    _check_text(rendered, answer, retelling)
    _check_finish(rendered, answer, retelling.stop_reason)


def _check_finish(rendered: Rendered, answer: Answer, stop_reason: str | None) -> None:
    count, limit = answer.usage.completion_tokens, rendered.params.max_tokens or 0
    at_claimed_limit = answer.artifact.setup.get("max_tokens") == str(count)
    if stop_reason != "stop" and answer.finish_reason == "length":
        if count == limit or (count > limit and at_claimed_limit):
            return
        if at_claimed_limit:
            raise Finding(
                Reason.SETUP_DIFFERS,
                f"The executor says that its own limit ended the answer at {count} "
                f"tokens; this server's would be {limit}.",
            )
    if stop_reason is None or answer.finish_reason != rendered.finish_reason(
        stop_reason, answer.message
    ):
        raise Finding(
            Reason.FINISH_MISMATCH,
            f"The finish reason does not follow from the answer's {count} tokens.",
        )


def _check_text(rendered: Rendered, answer: Answer, retelling: Retelling) -> None:
    def echoed(parsed: Message) -> Message:
        return parsed._replace(content=rendered.echo + parsed.content)

    if rendered.is_streamed:
        # Parsing it whole is far cheaper, and nearly always gives the same message.
        # If that fails here, it fails again below unless a stream matches first.
        with suppress(Exception):
            whole = replace(rendered, is_streamed=False).messages(retelling, None)
            if answer.message in map(echoed, whole):
                return
    for expected in map(echoed, rendered.messages(retelling, answer.chunk_sizes)):
        if answer.message == expected:
            return

    raw = rendered.echo + "".join(retelling.texts)
    if rendered.has_parser and _parser_explains(
        answer.message, expected, raw, rendered.is_streamed
    ):
        raise Finding(
            Reason.TEXT_AMBIGUOUS,
            "The delivered text is not what this server's parser gives, "
            "but a parser could have made it from these tokens.",
        )
    raise Finding(
        Reason.TEXT_MISMATCH, "The delivered text does not follow from the tokens."
    )


def only_omits_text(rendered: Rendered, answer: Answer, tokens: list[int]) -> bool:
    """Whether the message is the tokens' text, less what some parser might drop."""
    raw = rendered.echo + "".join(retell(rendered, tokens).texts)
    message = answer.message
    return not message.tool_calls and _is_subsequence(
        _letters(message.reasoning, message.content), _letters(raw)
    )


def _parser_explains(
    delivered: Message, expected: Message, raw: str, streamed: bool
) -> bool:
    """Parsers change between releases. They drop text and re-punctuate it, but do
    not invent words."""
    if not streamed and expected == Message(raw, "", ()):
        return _letters(*_texts(delivered)) == _letters(raw)
    # A streaming tool parser may repeat or complete arguments.
    texts = delivered[:2] if streamed else _texts(delivered)
    sources = _letters(raw), _letters(*_texts(expected))
    return all(
        any(_is_subsequence(_letters(text), source) for source in sources)
        for text in texts
    )


def _texts(message: Message) -> tuple[str, ...]:
    calls = (text for call in message.tool_calls for text in call)
    return message.reasoning, message.content, *calls


def _letters(*texts: str) -> str:
    return "".join(filter(str.isalnum, "".join(texts))).casefold()


def _is_subsequence(part: str, whole: str) -> bool:
    remaining = iter(whole)
    return all(character in remaining for character in part)
