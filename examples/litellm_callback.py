# SPDX-License-Identifier: Apache-2.0
"""A LiteLLM callback that sends each answer to `vllm-audit serve`.

Copy it beside LiteLLM's config, as docs/reference/auditor.md says. It needs only what
LiteLLM has. No request waits for it, and what the auditor cannot take is dropped.
"""

import asyncio
import json
import logging
import os
from typing import Any

import httpx
import litellm
from litellm.integrations.custom_logger import CustomLogger

_MOST_WAITING, _TIMEOUT_SECONDS = 256, 10
_FIELDS = (
    *("call_type", "status", "model", "custom_llm_provider", "api_base", "startTime"),
    *("messages", "model_parameters", "response", "stream", "cache_hit"),
)
# Any other may be sent a request in a form of its own.
_SPEAK_OPENAI = {"openai", "openrouter", *litellm.openai_compatible_providers}
_REDACTED = [{"role": "user", "content": "redacted-by-litellm"}]
_logger = logging.getLogger("vllm-audit")


def _line_of(call: dict[str, Any]) -> dict[str, Any]:
    logged = call["standard_logging_object"]
    line = {name: logged.get(name) for name in _FIELDS}
    line["guardrail_information"] = bool(logged.get("guardrail_information"))
    sent = (call.get("additional_args") or {}).get("complete_input_dict")
    is_open = line["messages"] and line["messages"] != _REDACTED
    is_wanted = is_open and line["custom_llm_provider"] in _SPEAK_OPENAI
    # The log alone lacks the fields that OpenAI does not have.
    if is_wanted and isinstance(sent, dict) and "messages" in sent:
        request = sent | (sent.get("extra_body") or {})
        for option in "extra_body", "extra_headers", "extra_query", "timeout":
            request.pop(option, None)
        line |= {"sent_request": request, "messages": None, "model_parameters": None}
    return line


class Auditor(CustomLogger):
    def __init__(self) -> None:
        super().__init__()
        key = os.environ.get("VLLM_AUDIT_KEY")
        self._client = httpx.AsyncClient(
            base_url=os.environ.get("VLLM_AUDIT_URL", "http://127.0.0.1:8400"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT_SECONDS,
            limits=httpx.Limits(max_connections=8),
        )
        self._waiting: set[asyncio.Task[None]] = set()
        self._is_failing = False

    async def async_log_success_event(self, kwargs: Any, *_: Any, **__: Any) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            return self._fail("it is too slow")
        self._waiting.add(task := asyncio.create_task(self._send(kwargs)))
        task.add_done_callback(self._waiting.discard)

    async def _send(self, call: dict[str, Any]) -> None:
        try:
            body = json.dumps(_line_of(call), default=str)
            (await self._client.post("/logs/litellm", content=body)).raise_for_status()
            self._is_failing = False
        except httpx.HTTPStatusError as error:
            self._fail(f"it answered {error.response.status_code}")
        except Exception as error:
            self._fail(type(error).__name__)

    def _fail(self, cause: str) -> None:
        if not self._is_failing:
            _logger.warning("Answers do not reach vllm-audit: %s.", cause)
        self._is_failing = True


auditor = Auditor()
