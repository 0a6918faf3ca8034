# SPDX-License-Identifier: Apache-2.0
"""Turns each choice of any route's response into a chat response with one choice, so
that one reader, one digest and one set of checks serve them all."""

from vllm_verify.wire.fields import Survey
from vllm_verify.wire.request import Case
from vllm_verify.wire.reshaping.choices import split_choices
from vllm_verify.wire.reshaping.completions import completion_as_chat
from vllm_verify.wire.reshaping.messages import message_as_chat
from vllm_verify.wire.reshaping.responses import EVENT_PREFIX, response_as_chat
from vllm_verify.wire.routes import Route
from vllm_verify.wire.stored import Reshaped, unwrap


def reshape(case: Case) -> list[Reshaped]:
    """One for each of the request's choices, or a Finding."""
    survey = Survey()
    prefix = EVENT_PREFIX if case.route is Route.RESPONSES else None
    is_named = case.route is Route.MESSAGES
    chat = unwrap(case.response, survey, prefix, case.decode, is_named)
    if case.route is Route.RESPONSES:
        chat = response_as_chat(chat, survey)
    elif case.route is Route.COMPLETIONS:
        chat = completion_as_chat(chat, survey)
    elif case.route is Route.MESSAGES:
        chat = message_as_chat(chat, survey)
    n = case.request.n
    parts = split_choices(chat, n, case.draw, survey) if n > 1 else [chat]
    return [Reshaped(part, survey) for part in parts]
