# SPDX-License-Identifier: Apache-2.0
"""Checks that the delivered text and finish reason follow from the tokens.

The tokens go through the same detokenizer and parsers that an executor uses.
"""

import copy
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from vllm.entrypoints.openai.chat_completion.message_assembly import (
    assemble_chat_message_fields,
    get_echo_content,
)
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.entrypoints.openai.validation.answer import Answer, Message, join_deltas
from vllm.entrypoints.openai.validation.rendering import Rendered
from vllm.entrypoints.openai.validation.verdicts import Finding, Reason
from vllm.entrypoints.serve.utils.tool_calls_utils import resolve_finish_reason
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.utils import check_sequence_repetition
from vllm.v1.engine.detokenizer import IncrementalDetokenizer


class Retelling(NamedTuple):
    texts: list[str]
    """The text that each token releases, up to the one that ends the answer."""
    stop_reason: str | None
    """Why the answer ends there, or None if nothing but a length limit would."""


def retell(rendered: Rendered, tokens: list[int]) -> Retelling:
    params = rendered.resolved_params
    stop_ids = {params.eos_token_id, *(params.stop_token_ids or ())}
    detokenizer = IncrementalDetokenizer.from_new_request(
        rendered.chat.renderer.tokenizer, rendered.resolved
    )
    texts: list[str] = []
    seen: list[int] = []
    reason = None
    for token in tokens:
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
        texts.append(detokenizer.get_next_output_text(finished, delta=True))
        if finished:
            break
    return Retelling(texts, reason)


def token_texts(rendered: Rendered, tokens: list[int]) -> list[str]:
    """Each token's text, for display. A split character goes to its last token."""
    request = copy.copy(rendered.resolved)
    request.sampling_params = SamplingParams(skip_special_tokens=False)
    detokenizer = IncrementalDetokenizer.from_new_request(
        rendered.chat.renderer.tokenizer, request
    )
    texts = []
    for token in tokens:
        detokenizer.update([token], stop_terminated=False)
        texts.append(detokenizer.get_next_output_text(finished=False, delta=True))
    return texts


def check_binding(rendered: Rendered, answer: Answer, tokens: list[int]) -> None:
    if answer.usage.prompt_tokens != len(rendered.prompt_token_ids):
        raise Finding(
            Reason.USAGE_MISMATCH,
            f"`usage` claims {answer.usage.prompt_tokens} prompt tokens, "
            f"but the prompt has {len(rendered.prompt_token_ids)}.",
        )
    texts, stop_reason = retell(rendered, tokens)
    if len(texts) < len(tokens):
        raise Finding(
            Reason.FINISH_MISMATCH,
            f"The answer goes on past position {len(texts) - 1}, which ends it.",
        )
    if answer.finish_reason == "abort":
        raise Finding(Reason.INCOMPLETE_STREAM, "The executor aborted the request.")
    _check_text(rendered, answer, tokens, texts, stop_reason or "length")
    _check_finish(rendered, answer, stop_reason)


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
    has_calls = bool(answer.message.tool_calls)
    if stop_reason is None or answer.finish_reason != resolve_finish_reason(
        stop_reason, rendered.request, has_calls
    ):
        raise Finding(
            Reason.FINISH_MISMATCH,
            f"The finish reason does not follow from the answer's {count} tokens.",
        )


def _check_text(
    rendered: Rendered, answer: Answer, tokens: list[int], texts: list[str], finish: str
) -> None:
    request, delivered = rendered.request, answer.message
    echo = ""
    if request.echo:
        role = rendered.chat.get_chat_request_role(request)
        echo = get_echo_content(rendered.conversation, role)
    raw = "".join(texts)

    # Whether it was a stream is the request's to say. A relay may have joined or
    # split the chunks, and a signature does not cover that.
    def readings() -> Iterator[Message]:
        if request.stream:
            for sizes in filter(None, (answer.chunk_sizes, (1,) * len(tokens))):
                yield _parse_stream(rendered, tokens, texts, sizes, finish)
        yield _parse_whole(rendered, tokens, raw)

    for parsed in readings():
        expected = parsed._replace(content=echo + parsed.content)
        if delivered == expected:
            return

    if rendered.chat.parser_cls and _parser_explains(
        delivered, expected, echo + raw, bool(request.stream)
    ):
        raise Finding(
            Reason.TEXT_AMBIGUOUS,
            "The delivered text is not what this server's parser gives, "
            "but a parser could have made it from these tokens.",
        )
    raise Finding(
        Reason.TEXT_MISMATCH, "The delivered text does not follow from the tokens."
    )


def _parse_whole(rendered: Rendered, tokens: list[int], text: str) -> Message:
    chat, request = rendered.chat, rendered.request
    parsed: tuple[Any, Any, Any] = None, text, None
    if (parser := rendered.new_parser()) is not None:
        parser.set_prompt_token_ids(rendered.prompt_token_ids)
        parsed = parser.parse(
            text,
            request,
            enable_auto_tools=chat.enable_auto_tools,
            model_output_token_ids=tokens,
        )
    fields = assemble_chat_message_fields(
        request,
        *parsed,
        enable_auto_tools=chat.enable_auto_tools,
        parser_cls=chat.parser_cls,
    )
    calls = [call.model_dump() for call in fields.tool_calls]
    return join_deltas([{**fields._asdict(), "tool_calls": calls}], indexed=False)


def _parse_stream(
    rendered: Rendered,
    tokens: list[int],
    texts: list[str],
    chunk_sizes: tuple[int, ...],
    finish: str,
) -> Message:
    processor = ChatStreamProcessor(
        rendered.request,
        rendered.new_parser(),
        enable_auto_tools=rendered.chat.enable_auto_tools,
        parser_cls=rendered.chat.parser_cls,
    )
    deltas = []
    for start, end in pairwise(accumulate(filter(None, chunk_sizes), initial=0)):
        delta, _ = processor.step(
            "".join(texts[start:end]),
            tokens[start:end],
            finish if end == len(tokens) else None,
            rendered.prompt_token_ids,
        )
        if delta is not None:
            deltas.append(delta.model_dump())
    return join_deltas(deltas)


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
