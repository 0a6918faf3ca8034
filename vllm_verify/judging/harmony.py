# SPDX-License-Identifier: Apache-2.0
"""How gpt-oss writes an answer. Its renderer cannot show that, because it drops the
reasoning of an earlier answer, and writes its calls in another order."""

from collections.abc import Iterator

from vllm_verify.wire.message import Message

NEXT_TURN = "<|start|>assistant"
"""A prompt ends with this."""
_BETWEEN = f"<|end|>{NEXT_TURN}"
_FINAL_HEADERS = "<|channel|>final", "<|channel|>final <|constrain|>json"
_CALL_HEADERS = (
    "<|channel|>commentary to=functions.{} <|constrain|>json",
    "<|channel|>commentary to=functions.{} json",
    "<|channel|>commentary to=functions.{}",
    "<|channel|>analysis to=functions.{} <|constrain|>json",
    " to=functions.{}<|channel|>commentary json",
)


def spellings(message: Message) -> Iterator[str]:
    """The likeliest first. The end token is left out."""
    content, reasoning, calls = message
    for header in _CALL_HEADERS if calls else _FINAL_HEADERS:
        prose = {
            "<|channel|>analysis": reasoning,
            "<|channel|>commentary" if calls else header: content,
        }
        parts = [part for part in prose.items() if part[1]]
        parts += [(header.format(call.name), call.arguments) for call in calls]
        if parts:
            yield _BETWEEN.join(f"{start}<|message|>{text}" for start, text in parts)
