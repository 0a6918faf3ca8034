# SPDX-License-Identifier: Apache-2.0
"""A validate endpoint, for any route: a body in, and a verdict or a refusal out."""

import asyncio
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from vllm.entrypoints.openai.validation.rendered import Rendered
from vllm.entrypoints.openai.validation.routes.adapter import RouteAdapter
from vllm.entrypoints.openai.validation.validator import Validator
from vllm.entrypoints.serve.exception_handling.error_response import (
    create_error_response,
)
from vllm.entrypoints.serve.utils.api_utils import load_aware_call, with_cancellation
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.validation.cases import read_contract_job
from vllm.validation.wire.positions import decode_packed
from vllm_verify.admission import refusal
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.judging.judge import Judge
from vllm_verify.verdicts import BadRequest, CheckFailed, Fault, Reason
from vllm_verify.wire.request import Job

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
        async with validator.slots.hold_body(raw_request.stream(), declared) as data:
            return await _validate(data, raw_request, validator, route)
    except ClientDisconnect:
        return Response()
    except (BadRequest, GracefulHTTPError) as error:
        status = error.http_status if isinstance(error, GracefulHTTPError) else None
        # Its frames hold the body, in a cycle with the task that raised it.
        message, kind, status, headers = refusal(error.with_traceback(None), status)
        body = create_error_response(message, kind, status)
        return JSONResponse(body.model_dump(), status, headers)


@with_cancellation
@load_aware_call
async def _validate(
    data: bytes, raw_request: Request, validator: Validator, route: RouteAdapter
) -> Response:
    try:
        async with validator.slots.hold():
            job, request = await validator.off_loop(_decode, data, route)
            if job.reference is not None:
                result = await Judge(None, validator.bare_policy).validate_job(job)
                hold_to_lines(result)
            else:
                route.handler._preflight()  # Raises if the engine takes no request.
                rendered = await _render(route, request, job)
                result = await validator.validate(job, rendered)
            validator.metrics.record(result)
            dump = result.model_dump_json
            content = await validator.off_loop(dump) if job.per_position else dump()
    except asyncio.CancelledError:
        validator.metrics.dropped.labels("client_gone").inc()
        raise
    return Response(content, media_type="application/json")


def _decode(data: bytes, route: RouteAdapter) -> tuple[Job, Any]:
    body = decode_packed(data)
    job = read_contract_job(body, route.route)
    if job.reference is not None:  # The request may be for any model.
        return job, None
    job = replace(job, owns_response=True)
    try:
        return job, route.read_request(body["request"])
    except Exception as error:
        raise _invalid(route, error) from None


async def _render(
    route: RouteAdapter, request: Any, job: Job
) -> Rendered | CheckFailed:
    pinned = job.request.profile
    try:
        return await route.render(request, job.model)
    except Exception as error:
        # The pinned profile may have what this one lacks, such as a tool parser.
        if pinned and (own := await route.profile()).sha256 != pinned:
            return CheckFailed(Reason.PROFILE_DIFFERS, own.not_pinned)
        if isinstance(error, GracefulHTTPError):
            raise
        if (
            isinstance(error, VLLMValidationError)
            and error.parameter in _CONTEXT_PARAMETERS
        ):
            return CheckFailed(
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
