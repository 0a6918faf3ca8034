# SPDX-License-Identifier: Apache-2.0
"""A request of any route, as the chat request that makes the same prompt. What chat
has no form for stays as a part of its own type."""

from vllm_verify.wire.chat_requests.messages import messages_as_chat
from vllm_verify.wire.chat_requests.responses import responses_as_chat
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json


def request_as_chat(route: Route, request: Json) -> Json:
    """Or BadRequest. One of /v1/completions has no messages, and stays as it is."""
    if route is Route.MESSAGES:
        return messages_as_chat(request)
    return responses_as_chat(request) if route is Route.RESPONSES else request
