# SPDX-License-Identifier: Apache-2.0
"""Turns each choice of any route's response into a chat response with one choice, so
that one reader, one digest and one set of checks serve them all."""

from vllm.validation.wire.fields import Survey
from vllm.validation.wire.request import Case
from vllm.validation.wire.reshaping.choices import split_choices
from vllm.validation.wire.reshaping.completions import completion_as_chat
from vllm.validation.wire.reshaping.responses import EVENT_PREFIX, response_as_chat
from vllm.validation.wire.routes import Route
from vllm.validation.wire.stored import Reshaped, unwrap


def reshape(case: Case) -> list[Reshaped]:
    """One for each of the request's choices, or a Finding."""
    survey = Survey()
    if case.route is Route.RESPONSES:
        chat = response_as_chat(unwrap(case.response, survey, EVENT_PREFIX), survey)
    elif case.route is Route.COMPLETIONS:
        chat = completion_as_chat(unwrap(case.response, survey), survey)
    else:
        chat = unwrap(case.response, survey)
    n = case.request.n
    parts = split_choices(chat, n, case.draw, survey) if n > 1 else [chat]
    return [Reshaped(part, survey) for part in parts]
