# SPDX-License-Identifier: Apache-2.0
"""Whether a field that we do not know could matter, where there is no artifact."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from vllm_verify.wire.message import Message
from vllm_verify.wire.request import PROMPT_FIELDS, SAMPLING_FIELDS
from vllm_verify.wire.shapes import Json

EMPTY: tuple[Any, ...] = (None, "", [], {})
TEMPLATE_OPTIONS = "chat_template_kwargs", "reasoning_effort", "documents"
"""A reference follows these, but many a provider ignores them."""

_FOLLOWED = {
    *(*PROMPT_FIELDS, *SAMPLING_FIELDS, *TEMPLATE_OPTIONS),
    *("model", "system", "instructions", "seed", "n", "inference_id", "profile"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens"),
    *("stop", "stop_sequences", "stop_token_ids", "ignore_eos", "bad_words"),
    *("logit_bias", "allowed_token_ids", "thinking_token_budget", "include_reasoning"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "text"),
    *("structured_outputs", "output_config", "echo", "suffix", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("truncate_prompt_tokens", "truncation_side", "repetition_detection"),
    *("media_io_kwargs", "mm_processor_kwargs"),
}
# These say how an answer is routed, billed or reported, and not what it is.
_BESIDE_THE_MODEL = re.compile(
    r"(return|stream|include|guided|prompt_cache|cache)(_\w+)?|\w*logprob\w*"
    r"|\w+_special_tokens|(request|session)_id|api_key|user|metadata|store|usage"
    r"|provider|priority|service_tier|safety_identifier|trace"
)
_OF_A_TURN = {
    *("role", "content", "name", "tool_calls", "tool_call_id", "cache_control"),
    *("reasoning", "reasoning_content"),
}
_MOST_NAMES = 8
# A type, a name, an id or a signature. Prose, code and links all need other characters.
_LABEL = re.compile(r"(?!.*//)[\w./:-]*|[\w+/=-]*", re.ASCII)


def unknown_in_request(request: Json) -> list[str]:
    """The fields that may have changed the prompt or the draw, for all we know."""
    others = set(map(shown_name, _given(request) - _FOLLOWED))
    names = {name for name in others if not _BESIDE_THE_MODEL.fullmatch(name)}
    turns = request.get("messages")
    for place, turn in enumerate(reversed(turns) if isinstance(turns, list) else ()):
        # An app sends earlier answers back whole, so their fields are the provider's.
        if isinstance(turn, dict) and not (place and turn.get("role") == "assistant"):
            names |= {f"messages.{shown_name(n)}" for n in _given(turn) - _OF_A_TURN}
    return sorted(names)[:_MOST_NAMES]


def adds_to(message: Message, values: list[Any]) -> bool:
    """Whether the values of one unknown field of a message, chunk by chunk, give a
    client something to show or run that the message itself does not."""
    texts = defaultdict(list)
    for path, text in _strings(values):
        texts[path].append(text)
    calls = (part for call in message.tool_calls for part in call)
    checked = message.content, message.reasoning, *calls
    for pieces in texts.values():
        whole = "".join(pieces).strip()
        if not (_LABEL.fullmatch(whole) or any(whole in each for each in checked)):
            return True
    return False


def shown_name(name: str, otherwise: str = "other") -> str:
    """A name is someone else's text, and is shown only if it is plain."""
    is_plain = name.isascii() and name.isidentifier() and len(name) < 40
    return name if is_plain else otherwise


def _given(fields: Json) -> set[str]:
    return {name for name, value in fields.items() if value not in EMPTY}


def _strings(values: list[Any]) -> Iterator[tuple[int, str]]:
    """Each with a hash of the names that lead to it."""
    left = deque((0, value) for value in values)
    while left:
        path, value = left.popleft()
        if isinstance(value, str):
            yield path, value
        elif isinstance(value, list):
            left += ((path, each) for each in value)
        elif isinstance(value, dict):
            left += ((hash((path, name)), each) for name, each in value.items())
