# SPDX-License-Identifier: Apache-2.0
"""The real openai client, reading a saved response in place of a server's."""

from typing import Any

import httpx2
import openai


def stream_of(events: str) -> Any:
    """The client's stream helper, as a context manager."""
    return _completions(events, "text/event-stream").stream(model="m", messages=[])


def completion_of(text: str) -> Any:
    return _completions(text, "application/json").create(model="m", messages=[])


def _completions(body: str, content_type: str) -> Any:
    def reply(request: httpx2.Request) -> httpx2.Response:
        headers = {"Content-Type": content_type}
        return httpx2.Response(200, headers=headers, content=body.encode())

    client = openai.OpenAI(
        api_key="none",
        base_url="http://127.0.0.1/v1",
        http_client=httpx2.Client(transport=httpx2.MockTransport(reply)),
    )
    return client.chat.completions
