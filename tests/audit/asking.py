# SPDX-License-Identifier: Apache-2.0
import json

import requests

FRAUD = {"verdict": "fraud", "reason": "distance_exceeded", "fault": "executor"}


def post(auditor, content="Hi", name="acme", options=None, **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": content}], **fields}
    return requests.post(
        f"{auditor.url}/{name}/v1/chat/completions",
        json=body,
        **{"headers": auditor.headers, "timeout": 60, **(options or {})},
    )


def decoded(reply):
    if reply.headers["Content-Type"].startswith("application/json"):
        return reply.json()
    lines = [line.removeprefix("data: ") for line in reply.text.split("\n") if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]
