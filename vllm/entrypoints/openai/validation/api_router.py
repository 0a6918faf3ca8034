# SPDX-License-Identifier: Apache-2.0
"""POST /v1/chat/completions/validate."""

import asyncio
import io
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.validation.case import DISTANCE, REPLAY, Case, read_case
from vllm.entrypoints.openai.validation.document import (
    MAX_BODY_BYTES,
    BodyMeter,
    OverLimit,
    check_limit,
    decode_metered,
)
from vllm.entrypoints.openai.validation.protocol import ValidationResponse
from vllm.entrypoints.openai.validation.rendering import Rendered, render
from vllm.entrypoints.openai.validation.serving import (
    VerifiableChat,
    check_chat_request,
)
from vllm.entrypoints.openai.validation.slots import ValidatorBusy
from vllm.entrypoints.openai.validation.verdicts import BadRequest, Finding, Reason
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import (
    create_error_response,
)
from vllm.entrypoints.serve.utils.api_utils import (
    load_aware_call,
    validate_json_request,
    with_cancellation,
)
from vllm.exceptions import GracefulHTTPError, VLLMValidationError

router = APIRouter()

UPLOAD_TIMEOUT_SECONDS = 300
_MAX_ERROR_LENGTH = 2000

# How the renderer names a request that is too long for this server's context.
_CONTEXT_PARAMETERS = (
    "input_text",
    "input_tokens",
    "max_tokens",
    "max_completion_tokens",
)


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
        "signature": {"type": "string"},
        "public_key": {"type": "string"},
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
@load_aware_call
async def validate_chat_completion(raw_request: Request) -> Response:
    """Check that an executor ran the model and drew its tokens by the contract."""
    chat: VerifiableChat = raw_request.app.state.openai_serving_chat
    try:
        declared = int(raw_request.headers.get("content-length", 0))
        check_limit(declared, MAX_BODY_BYTES, "bytes")
        # Before the body is read, so that a waiting validation holds no memory.
        async with chat.validation_slots.hold():
            return await _validate(await _read_body(raw_request), raw_request)
    except ClientDisconnect:
        return Response()
    except (BadRequest, GracefulHTTPError) as error:
        # Its frames hold the body, in a cycle with the task that raised it.
        return _refusal(error.with_traceback(None))


@with_cancellation
async def _validate(data: bytes, raw_request: Request) -> Response:
    chat: VerifiableChat = raw_request.app.state.openai_serving_chat
    validator = chat.validator
    case, request = await validator.off_loop(_decode, data)
    chat._preflight()
    try:
        result = await validator.validate(case, await _render(chat, request))
    except asyncio.CancelledError:
        validator.metrics.dropped.labels("client_gone").inc()
        raise
    validator.metrics.record(result)
    content = await validator.off_loop(result.model_dump_json)
    return Response(content, media_type="application/json")


def _decode(data: bytes) -> tuple[Case, Any]:
    body = decode_metered(data)
    return read_case(body), body["request"]


async def _render(chat: VerifiableChat, fields: Any) -> Rendered | Finding:
    try:
        request = await chat.validator.off_loop(
            ChatCompletionRequest.model_validate, fields
        )
        check_chat_request(request, "inference_id")
        if request.enforced_tokens is not None or not request.messages:
            raise ValueError("it must have `messages`, and no `enforced_tokens`")
        return await render(chat, request)
    except GracefulHTTPError:
        raise
    except Exception as error:
        if (
            isinstance(error, VLLMValidationError)
            and error.parameter in _CONTEXT_PARAMETERS
        ):
            limit = chat.model_config.max_model_len
            detail = f"The request needs more than this server's {limit} tokens."
            return Finding(Reason.LIMIT_EXCEEDED, detail)
        raise BadRequest(f"`request` is not a valid chat request: {error}") from None


async def _read_body(raw_request: Request) -> bytes:
    body = io.BytesIO()  # Unlike a join, it never holds the body twice.
    meter = BodyMeter()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            async for part in raw_request.stream():
                meter.add(part)
                body.write(part)
    except TimeoutError:
        raise GracefulHTTPError(
            f"The body did not arrive within {UPLOAD_TIMEOUT_SECONDS} seconds.",
            HTTPStatus.REQUEST_TIMEOUT,
        ) from None
    return body.getvalue()


def _refusal(error: BadRequest | GracefulHTTPError) -> Response:
    if isinstance(error, GracefulHTTPError):
        message, status = error.message, error.http_status
    elif isinstance(error, OverLimit):
        message, status = str(error), HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    else:
        message, status = str(error), HTTPStatus.BAD_REQUEST
    # The message may quote the caller's text, which may not be valid Unicode.
    message = message[:_MAX_ERROR_LENGTH].encode(errors="replace").decode()
    kind = "BadRequestError" if status == HTTPStatus.BAD_REQUEST else status.phrase
    headers = {"Retry-After": "1"} if isinstance(error, ValidatorBusy) else None
    body = create_error_response(message, kind, status)
    return JSONResponse(body.model_dump(), status, headers)


def attach_router(app: FastAPI) -> None:
    app.include_router(router)
