# SPDX-License-Identifier: Apache-2.0
"""Turns each choice of any route's response into a chat response with one choice, so
that one reader, one digest and one set of checks serve them all."""

from vllm_verify.verdicts import Draw
from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.request import Job
from vllm_verify.wire.reshaping.choices import split_choices
from vllm_verify.wire.reshaping.completions import completion_as_chat
from vllm_verify.wire.reshaping.messages import message_as_chat
from vllm_verify.wire.reshaping.responses import response_as_chat
from vllm_verify.wire.routes import Route
from vllm_verify.wire.stored import Reshaped, unwrap


def reshape(job: Job) -> list[Reshaped]:
    """One for each of the request's choices, or CheckFailed."""
    scan = FieldScan(is_foreign=job.draw is not Draw.CONTRACT)
    chat = unwrap(job.response, scan, job.route, job.decode)
    if job.route is Route.RESPONSES:
        chat = response_as_chat(chat, scan)
    elif job.route is Route.COMPLETIONS:
        chat = completion_as_chat(chat, scan)
    elif job.route is Route.MESSAGES:
        chat = message_as_chat(chat, scan)
    n = job.request.n
    parts = split_choices(chat, n, job.draw, scan) if n > 1 else [chat]
    return [Reshaped(part, scan) for part in parts]
