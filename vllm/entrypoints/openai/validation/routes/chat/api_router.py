# SPDX-License-Identifier: Apache-2.0
"""POST /v1/chat/completions/validate, and GET /v1/validation/profile."""

from fastapi import APIRouter, Depends, FastAPI, Request, Response

from vllm.entrypoints.openai.validation.endpoint import serve_validation
from vllm.entrypoints.openai.validation.profile import Profile
from vllm.entrypoints.openai.validation.routes.chat.serving import VerifiableChat
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.validation.contracts import Draw
from vllm.validation.result import ValidationResponse
from vllm.validation.wire.request import DISTANCE, PROFILE_PATTERN, REPLAY

router = APIRouter()


def _schema(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


# Declared by hand: FastAPI would parse the body on the event loop, with no limits,
# and would answer a bad `response` with an error instead of a verdict.
_BODY_SCHEMA = {
    "title": "ValidationRequest",
    "type": "object",
    "required": ["request", "response"],
    "properties": {
        "request": _schema("ChatCompletionRequest"),
        "response": {
            "anyOf": [
                _schema("ChatCompletionResponse"),
                {"type": "array", "items": _schema("ChatCompletionStreamResponse")},
            ]
        },
        "stages": {
            "type": "array",
            "minItems": 1,
            "items": {"type": "string", "enum": [REPLAY, DISTANCE]},
        },
        "draw": {"type": "string", "enum": list(Draw)},
        "model": {"type": "string"},
        "signature": {"type": "string"},
        "public_key": {"type": "string"},
        "profile": {"type": "string", "pattern": PROFILE_PATTERN},
        "per_position": {"type": "boolean"},
    },
}


@router.post(
    "/v1/chat/completions/validate",
    dependencies=[Depends(validate_json_request)],
    response_model=ValidationResponse,
    responses={code: {"model": ErrorResponse} for code in (400, 404, 408, 413, 503)},
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": _BODY_SCHEMA}},
        }
    },
)
async def validate_chat_completion(raw_request: Request) -> Response:
    """Check that an executor ran the model and drew its tokens honestly."""
    chat: VerifiableChat = raw_request.app.state.openai_serving_chat
    return await serve_validation(chat.validator, chat.adapter, raw_request)


@router.get("/v1/validation/profile")
async def show_profile(raw_request: Request) -> Profile:
    """What fixes this server's tokens and text. A request can pin its `sha256`."""
    chat: VerifiableChat = raw_request.app.state.openai_serving_chat
    return await chat.adapter.profile()


def attach_router(app: FastAPI) -> None:
    app.include_router(router)
