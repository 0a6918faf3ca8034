# SPDX-License-Identifier: Apache-2.0
"""What of a request decides its greedy answer."""

from vllm_verify.wire.chat_requests import request_as_chat
from vllm_verify.wire.credentials import without_credentials
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json

# Every other field goes to the reference as it is, whether we know it or not.
_BESIDE_THE_QUESTION = {
    *("model", "models", "provider", "route", "service_tier", "priority", "profile"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "inference_id", "n"),
    *("stream", "stream_options", "logprobs", "top_logprobs", "return_token_ids"),
    *("max_tokens", "max_completion_tokens"),
    *("user", "safety_identifier", "prompt_cache_key", "metadata", "store"),
}


def question_of(request: Json, route: Route = Route.CHAT) -> Json:
    """As a chat request. It is equal for requests that have one greedy answer."""
    fields = request_as_chat(route, without_credentials(request))
    return {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _BESIDE_THE_QUESTION
    }


def prompt_text(question: Json) -> str:
    return "\n".join(_strings([question.get("messages"), question.get("tools")]))


def _strings(value: object) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for each in value for text in _strings(each)]
    return [value] if isinstance(value, str) else []
