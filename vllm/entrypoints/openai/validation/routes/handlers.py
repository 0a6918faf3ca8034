# SPDX-License-Identifier: Apache-2.0
"""Upstream's handlers, with ours in their place."""

from starlette.datastructures import State

from vllm.entrypoints.openai.validation.routes.chat.serving import VerifiableChat
from vllm.entrypoints.openai.validation.routes.completions.adapter import (
    CompletionAdapter,
)
from vllm.entrypoints.openai.validation.routes.completions.serving import (
    VerifiableCompletion,
)
from vllm.entrypoints.openai.validation.routes.responses.adapter import ResponsesAdapter
from vllm.entrypoints.openai.validation.routes.responses.serving import (
    VerifiableResponses,
)

__all__ = ["VerifiableChat", "VerifiableCompletion", "VerifiableResponses", "join"]


def join(state: State) -> None:
    """A server has one profile and one validator, which the chat handler holds."""
    if (chat := state.openai_serving_chat) is None:
        return
    shared = chat.adapter.profile, chat.adapter.tool_strict_level
    for handler, adapter in (
        (state.openai_serving_completion, CompletionAdapter),
        (state.openai_serving_responses, ResponsesAdapter),
    ):
        handler.adapter = adapter(handler, *shared)
