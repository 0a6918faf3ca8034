# SPDX-License-Identifier: Apache-2.0
"""What of a request goes into its artifact's `setup`."""

from collections.abc import Iterator
from typing import Any

from vllm.validation.wire.commitment import commit, short_hash
from vllm_verify.wire.request import SAMPLING_FIELDS
from vllm_verify.wire.routes import Route

# Every other field is committed to, and so is any that upstream adds.
_UNCOMMITTED = {
    # The header has these in another form.
    *("messages", "prompt", "input", "instructions", "inference_id", "seed", "n"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
    # An answer has one digest, streamed or not.
    "stream",
    # These change no token and no text.
    *("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids"),
    *("return_tokens_as_token_ids", "return_token_ids", "return_token_offsets"),
    *("return_prompt_text", "return_weight_versions", "routed_experts_prompt_start"),
    *("return_mm_kwargs", "mm_payload", "stream_options", "stream_interval"),
    *("user", "request_id", "session_id", "priority", "cache_salt", "profile"),
    *("length_penalty", "enforced_tokens", "logprobs_mode", "include", "store"),
    *("metadata", "service_tier", "safety_identifier", "enable_response_messages"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    # A proxy adds these between a prefill server and a decode server.
    *("kv_transfer_params", "ec_transfer_params"),
}
_SAME_AS_ABSENT: tuple[Any, ...] = (None, [], {}, {"type": "text"})
_TEXT_PARTS = (
    "text",
    "input_text",
    "output_text",
    "refusal",
    "thinking",
    "reasoning_text",
)


def commit_request(request: Any, route: Route) -> dict[str, str]:
    """Call before rendering, which changes the request."""
    names = type(request).model_fields.keys() - _UNCOMMITTED - SAMPLING_FIELDS.keys()
    fields = request.model_dump(mode="json", include=names, exclude_defaults=True)
    fields |= {name: getattr(request, name) for name in SAMPLING_FIELDS}
    if isinstance(request.stop, str):
        fields["stop"] = [request.stop]
    parts = {
        name: value for name, value in fields.items() if value not in _SAME_AS_ABSENT
    }
    if route is Route.COMPLETIONS and request.return_token_ids:
        parts.pop("echo", None)  # It then repeats nothing.
    if route is Route.CHAT and request.tools and request.tool_choice is None:
        parts["tool_choice"] = None  # Parsers take this for "auto", and not "none".
    given = vars(request)  # Reading chat's `max_tokens` as an attribute warns.
    limit = next((given[n] for n in route.limit_fields if given[n] is not None), None)
    setup = commit(request.seed or 0, limit, parts, given.get("n") or 1)
    # The prompt's tokens hold only placeholders for these.
    if media := list(_media_parts(request)):
        setup["media"] = short_hash(media)
    return setup


def has_remote_media(request: Any) -> bool:
    return any(map(_is_link, _media_parts(request)))


def _media_parts(request: Any) -> Iterator[object]:
    messages = vars(request).get("messages") or vars(request).get("input")
    for message in messages if isinstance(messages, list) else ():
        fields = message if isinstance(message, dict) else {}
        content = fields.get("content") or fields.get("output")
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
