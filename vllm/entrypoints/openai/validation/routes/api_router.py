# SPDX-License-Identifier: Apache-2.0
"""POST /validate under each route, and GET /v1/validation/profile."""

from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response

from vllm.entrypoints.openai.validation.adapter import RouteAdapter
from vllm.entrypoints.openai.validation.endpoint import serve_validation
from vllm.entrypoints.openai.validation.profile import Profile
from vllm.entrypoints.openai.validation.routes.messages import MessagesAdapter
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm_verify.policies.built_in import BUILT_IN
from vllm_verify.result import ValidationResponse
from vllm_verify.samplers import SAMPLERS
from vllm_verify.verdicts import Draw
from vllm_verify.wire.request import DISTANCE, PROFILE_PATTERN, REPLAY
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json

router = APIRouter()


def _schema(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _validate_route(route: Route, request: str, whole: Json, chunk: Json) -> Any:
    # Declared by hand: FastAPI would parse the body on the event loop, with no limits,
    # and would answer a bad `response` with an error instead of a verdict.
    body = {
        "title": "ValidationRequest",
        "type": "object",
        "required": ["request", "response"],
        "properties": {
            "request": _schema(request),
            "response": {"anyOf": [whole, {"type": "array", "items": chunk}]},
            "stages": {
                "type": "array",
                "minItems": 1,
                "items": {"type": "string", "enum": [REPLAY, DISTANCE]},
            },
            "draw": {"type": "string", "enum": list(Draw)},
            "sampler": {"type": "string", "enum": list(SAMPLERS)},
            "fallback": {"type": "string", "enum": [Draw.ANY]},
            "reference": {"description": "A recorded replay of the same tokens."},
            "policy": {"anyOf": [{"enum": list(BUILT_IN)}, {"type": "object"}]},
            "model": {"type": "string"},
            "signature": {"type": "string"},
            "public_key": {"type": "string"},
            "profile": {"type": "string", "pattern": PROFILE_PATTERN},
            "per_position": {"type": "boolean"},
            "record": {"type": "boolean"},
        },
    }
    content = {"application/json": {"schema": body}}
    return router.post(
        f"{route}/validate",
        dependencies=[Depends(validate_json_request)],
        response_model=ValidationResponse,
        responses={
            code: {"model": ErrorResponse} for code in (400, 404, 408, 413, 503)
        },
        openapi_extra={"requestBody": {"required": True, "content": content}},
    )


async def _serve(adapter: RouteAdapter, raw_request: Request) -> Response:
    validator = raw_request.app.state.openai_serving_chat.validator
    return await serve_validation(validator, adapter, raw_request)


@_validate_route(
    Route.CHAT,
    "ChatCompletionRequest",
    _schema("ChatCompletionResponse"),
    _schema("ChatCompletionStreamResponse"),
)
async def validate_chat_completion(raw_request: Request) -> Response:
    """Check that an executor ran the model and drew its tokens honestly."""
    return await _serve(raw_request.app.state.openai_serving_chat.adapter, raw_request)


@_validate_route(
    Route.COMPLETIONS,
    "CompletionRequest",
    _schema("CompletionResponse"),
    _schema("CompletionStreamResponse"),
)
async def validate_completion(raw_request: Request) -> Response:
    """The same, for a completion."""
    return await _serve(
        raw_request.app.state.openai_serving_completion.adapter, raw_request
    )


@_validate_route(
    Route.RESPONSES, "ResponsesRequest", {"type": "object"}, {"type": "object"}
)
async def validate_response(raw_request: Request) -> Response:
    """The same, for a response or its events."""
    return await _serve(
        raw_request.app.state.openai_serving_responses.adapter, raw_request
    )


@_validate_route(
    Route.MESSAGES, "AnthropicMessagesRequest", {"type": "object"}, {"type": "object"}
)
async def validate_message(raw_request: Request) -> Response:
    """The same, for a message of Anthropic's API or its events. It has no artifact."""
    state = raw_request.app.state
    chat = state.openai_serving_chat.adapter
    adapter = MessagesAdapter(state.anthropic_serving_messages, chat)
    return await _serve(adapter, raw_request)


@router.get("/v1/validation/profile")
async def show_profile(raw_request: Request) -> Profile:
    """What fixes this server's tokens and text. A request can pin its `sha256`."""
    return await raw_request.app.state.openai_serving_chat.adapter.profile()


def attach_router(app: FastAPI) -> None:
    app.include_router(router)
