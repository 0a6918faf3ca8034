# SPDX-License-Identifier: Apache-2.0
"""A validate endpoint, for any route: a body in, and a verdict or a refusal out."""

import asyncio
import io
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from vllm.entrypoints.openai.validation.adapter import Rendered, RouteAdapter
from vllm.entrypoints.openai.validation.slots import ValidatorBusy
from vllm.entrypoints.openai.validation.validator import Validator
from vllm.entrypoints.serve.exception_handling.error_response import (
    create_error_response,
)
from vllm.entrypoints.serve.utils.api_utils import load_aware_call, with_cancellation
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.validation.cases import read_contract_case
from vllm.validation.wire.positions import decode_packed
from vllm_verify.judging.judge import Judge
from vllm_verify.verdicts import BadRequest, Fault, Finding, Reason
from vllm_verify.wire.document import MAX_BODY_BYTES, BodyMeter, OverLimit, check_limit
from vllm_verify.wire.request import Case

UPLOAD_TIMEOUT_SECONDS = 300
_MAX_ERROR_LENGTH = 2000

# How the renderer names a request that is too long for this server's context.
_CONTEXT_PARAMETERS = (
    "input_text",
    "input_tokens",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
)


async def serve_validation(
    validator: Validator, route: RouteAdapter, raw_request: Request
) -> Response:
    try:
        declared = int(raw_request.headers.get("content-length", 0))
        check_limit(declared, MAX_BODY_BYTES, "bytes")
        with validator.slots.hold_body() as take:
            data = await _read_body(raw_request, take)
            return await _validate(data, raw_request, validator, route)
    except ClientDisconnect:
        return Response()
    except (BadRequest, GracefulHTTPError) as error:
        # Its frames hold the body, in a cycle with the task that raised it.
        return _refusal(error.with_traceback(None))


@with_cancellation
@load_aware_call
async def _validate(
    data: bytes, raw_request: Request, validator: Validator, route: RouteAdapter
) -> Response:
    try:
        async with validator.slots.hold():
            case, request = await validator.off_loop(_decode, data, route)
            if case.reference is not None:
                result = await Judge(None, validator.policy).validate_case(
                    case, request
                )
            else:
                route.check_ready()
                rendered = await _render(route, request, case)
                result = await validator.validate(
                    case, rendered, read=route.read_answer
                )
            validator.metrics.record(result)
            content = await validator.off_loop(result.model_dump_json)
    except asyncio.CancelledError:
        validator.metrics.dropped.labels("client_gone").inc()
        raise
    return Response(content, media_type="application/json")


def _decode(data: bytes, route: RouteAdapter) -> tuple[Case, Any]:
    body = decode_packed(data)
    case = replace(read_contract_case(body, route.route), owns_response=True)
    if case.reference is not None:  # The request may be for any model.
        return case, body["request"]
    try:
        return case, route.read_request(body["request"])
    except Exception as error:
        raise _invalid(route, error) from None


async def _render(route: RouteAdapter, request: Any, case: Case) -> Rendered | Finding:
    pinned = case.request.profile
    try:
        return await route.render(request, case.model)
    except Exception as error:
        # The pinned profile may have what this one lacks, such as a tool parser.
        if pinned and (own := await route.profile()).sha256 != pinned:
            return Finding(Reason.PROFILE_DIFFERS, own.not_pinned)
        if isinstance(error, GracefulHTTPError):
            raise
        if (
            isinstance(error, VLLMValidationError)
            and error.parameter in _CONTEXT_PARAMETERS
        ):
            return Finding(
                Reason.LIMIT_EXCEEDED,
                f"The request needs more than this server's {route.context} tokens.",
                # A profile fixes the context, so the executor had to refuse too.
                Fault.EXECUTOR if pinned else None,
            )
        raise _invalid(route, error) from None


def _invalid(route: RouteAdapter, error: Exception) -> BadRequest:
    return BadRequest(
        f"`request` is not a valid {route.route.name.lower()} request: {error}"
    )


async def _read_body(raw_request: Request, take: Callable[[int], None]) -> bytes:
    body = io.BytesIO()  # Unlike a join, it never holds the body twice.
    meter = BodyMeter()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            async for part in raw_request.stream():
                meter.add(part)
                take(len(part))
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
