# SPDX-License-Identifier: Apache-2.0
"""What of a chat request goes into its artifact's `setup`."""

from collections.abc import Iterator
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.validation.wire.commitment import commit, short_hash
from vllm.validation.wire.request import SAMPLING_FIELDS

# Every other field is committed to, and so is any that upstream adds.
_UNCOMMITTED = {
    # The header has these in another form.
    *("messages", "inference_id", "seed", "max_tokens", "max_completion_tokens"),
    # An answer has one digest, streamed or not.
    "stream",
    # These change no token and no text.
    *("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids"),
    *("return_tokens_as_token_ids", "return_token_ids", "return_token_offsets"),
    *("return_prompt_text", "return_weight_versions", "routed_experts_prompt_start"),
    *("return_mm_kwargs", "mm_payload", "stream_options", "stream_interval"),
    *("user", "request_id", "session_id", "priority", "cache_salt", "profile"),
    *("n", "length_penalty", "ec_transfer_params", "enforced_tokens"),
}
_COMMITTED = set(ChatCompletionRequest.model_fields) - _UNCOMMITTED
_SAME_AS_ABSENT: tuple[Any, ...] = (None, [], {}, {"type": "text"})
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


def commit_chat_request(request: ChatCompletionRequest) -> dict[str, str]:
    """Call before rendering, which changes the request."""
    fields = request.model_dump(
        mode="json", include=_COMMITTED - SAMPLING_FIELDS.keys(), exclude_defaults=True
    )
    fields |= {name: getattr(request, name) for name in SAMPLING_FIELDS}
    if isinstance(request.stop, str):
        fields["stop"] = [request.stop]
    parts = {
        name: value for name, value in fields.items() if value not in _SAME_AS_ABSENT
    }
    if request.tools and request.tool_choice is None:
        parts["tool_choice"] = None  # Parsers take this for "auto", and not "none".
    limit = request.max_completion_tokens
    if limit is None:
        limit = vars(request)["max_tokens"]  # Reading the attribute warns.
    setup = commit(request.seed or 0, limit, parts)
    # The prompt's tokens hold only placeholders for these.
    if media := list(_media_parts(request)):
        setup["media"] = short_hash(media)
    return setup


def has_remote_media(request: ChatCompletionRequest) -> bool:
    return any(map(_is_link, _media_parts(request)))


def _media_parts(request: ChatCompletionRequest) -> Iterator[object]:
    for message in request.messages:
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            # With a `uuid`, vLLM goes by a part's keys and not by its type.
            if isinstance(part, dict) and (
                part.get("type") not in _TEXT_PARTS or "uuid" in part
            ):
                yield part


def _is_link(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_link, value.values()))
    return isinstance(value, str) and value[:6].lower().startswith(
        ("http:", "https:", "file:")
    )
