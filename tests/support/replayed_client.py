# SPDX-License-Identifier: Apache-2.0
"""The real openai client, reading a saved stream in place of a server's."""

from typing import Any

import httpx2
import openai


def stream_of(events: str) -> Any:
    """The client's stream helper, as a context manager."""

    def reply(request: httpx2.Request) -> httpx2.Response:
        headers = {"Content-Type": "text/event-stream"}
        return httpx2.Response(200, headers=headers, content=events.encode())

    client = openai.OpenAI(
        api_key="none",
        base_url="http://127.0.0.1/v1",
        http_client=httpx2.Client(transport=httpx2.MockTransport(reply)),
    )
    return client.chat.completions.stream(model="m", messages=[])
