# SPDX-License-Identifier: Apache-2.0
"""Checks that the delivered text and finish reason follow from the tokens.

The tokens go through the same detokenizer and parsers that an executor uses.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from vllm.entrypoints.openai.validation.detokenizing import detokenize
from vllm.entrypoints.openai.validation.rendered import (
    Detokenized,
    ParserTimedOut,
    Rendered,
)
from vllm_verify.judging.findings import letters, unexplained
from vllm_verify.verdicts import CheckFailed, Effect, Reason
from vllm_verify.wire.choices import Answer
from vllm_verify.wire.message import Message


def check_delivery(
    rendered: Rendered, answer: Answer, tokens: list[int], claims_own_limit: bool
) -> Iterator[CheckFailed]:
    """All failures, so that one which has an excuse cannot hide another. With
    `claims_own_limit`, the executor may have had no room for more tokens."""
    detokenized = detokenize(rendered, tokens)
    if (count := len(detokenized.tokens)) < len(tokens):
        yield CheckFailed(
            Reason.FINISH_MISMATCH,
            f"The answer goes on past position {count - 1}, which ends it.",
        )
    elif answer.finish_reason == "abort":
        yield CheckFailed(Reason.INCOMPLETE_STREAM, "The executor aborted the request.")
    else:
        text = _check_text(rendered, answer, detokenized)
        finish = _check_finish(rendered, answer, detokenized, claims_own_limit)
        yield from filter(None, (text, finish))


def _check_finish(
    rendered: Rendered, answer: Answer, detokenized: Detokenized, claims_own_limit: bool
) -> CheckFailed | None:
    count, limit = len(detokenized.tokens), rendered.params.max_tokens or 0
    stop_reason = detokenized.stop_reason
    causes = [stop_reason] if stop_reason else []
    if stop_reason != "stop" and (count == limit or claims_own_limit):
        causes.append("length")
    for cause in causes:
        if answer.finish_reason != rendered.finish_reason(cause, answer.message):
            continue
        if cause != "length" or count >= limit:
            return None
        return CheckFailed(
            Reason.SETUP_DIFFERS,
            f"The executor says that its own limit ended the answer at {count} "
            f"tokens; this server's would be {limit}.",
        )
    for cause in causes:
        if answer.finish_reason in rendered.relabellings(cause, answer.message):
            return CheckFailed(
                Reason.RESPONSE_REWRITTEN,
                f"The finish reason is `{answer.finish_reason}`, which is a gateway's "
                "word for how this answer ends, and not this server's.",
            )
    return CheckFailed(
        Reason.FINISH_MISMATCH,
        f"The finish reason does not follow from the answer's {count} tokens.",
    )


def _check_text(
    rendered: Rendered, answer: Answer, detokenized: Detokenized
) -> CheckFailed | None:
    def echoed(parsed: Message) -> Message:
        return parsed._replace(content=rendered.echo + parsed.content)

    delivered, sizes = answer.message, answer.chunk_sizes
    if sum(sizes or ()) != len(detokenized.tokens):
        sizes = None
    if rendered.is_streamed:
        # Parsing it whole is far cheaper, and nearly always gives the same message.
        # If that fails here, it fails again below unless a stream matches first.
        with suppress(Exception):
            whole = replace(rendered, is_streamed=False).messages(detokenized, None)
            if delivered in map(echoed, whole):
                return None
    try:
        for expected in map(echoed, rendered.messages(detokenized, sizes)):
            if delivered == expected:
                return None
    except ParserTimedOut as timeout:
        expected = echoed(timeout.left)
        if delivered.tool_calls or delivered == expected:
            return CheckFailed(
                Reason.VALIDATOR_ERROR, "This server's parser timed out."
            )
    except Exception as error:
        # Stage 2 goes on, or tokens that break a parser would be a way round it.
        detail = f"This server's parser failed: {type(error).__name__}."
        return CheckFailed(Reason.VALIDATOR_ERROR, detail)

    raw = rendered.echo + "".join(detokenized.texts)
    if rendered.has_parser and _parser_explains(
        delivered, expected, raw, rendered.is_streamed
    ):
        return CheckFailed(
            Reason.TEXT_AMBIGUOUS,
            "The delivered text is not what this server's parser gives, "
            "but a parser could have made it from these tokens.",
        )
    only_omits = not delivered.tool_calls and not unexplained(
        letters(delivered.reasoning, delivered.content), letters(raw)
    )
    failure = CheckFailed(
        Reason.TEXT_MISMATCH,
        "The delivered text does not follow from the tokens.",
        effect=Effect.OMISSION if only_omits else Effect.WORDING,
    )
    calls = "".join(call.name + call.arguments for call in expected.tool_calls)
    failure.expected_text = expected.reasoning + expected.content + calls
    return failure


def _parser_explains(
    delivered: Message, expected: Message, raw: str, streamed: bool
) -> bool:
    """Parsers change between releases. They drop text and re-punctuate it, but do
    not invent words."""
    if not streamed and expected == Message(raw, "", ()):
        return letters(*_texts(delivered)) == letters(raw)
    # A streaming tool parser may repeat or complete arguments.
    texts = delivered[:2] if streamed else _texts(delivered)
    sources = letters(raw), letters(*_texts(expected))
    return all(
        any(not unexplained(letters(text), source) for source in sources)
        for text in texts
    )


def _texts(message: Message) -> tuple[str, ...]:
    calls = (text for call in message.tool_calls for text in call)
    return message.reasoning, message.content, *calls
