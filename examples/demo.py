# SPDX-License-Identifier: Apache-2.0
"""Serve a small model, then validate an honest answer and a tampered one."""

import copy
import sys

import requests
from local_servers import API_KEY, HEADERS, SMALL_MODEL, serve
from openai import OpenAI

TAMPERED_POSITION = 5


def validate(url: str, request: dict, response: dict) -> dict:
    body = {"request": request, "response": response}
    route = f"{url}/v1/chat/completions/validate"
    return requests.post(route, json=body, headers=HEADERS, timeout=600).json()


def main() -> int:
    print(f"==> Starting vLLM on {SMALL_MODEL} (about a minute)", flush=True)
    with serve() as server:
        request: dict = {
            "model": SMALL_MODEL,
            "messages": [{"role": "user", "content": "Why is the sky blue?"}],
            "temperature": 0.7,
            "seed": 42,
            "max_tokens": 40,
        }
        verifiable = {"inference_id": "demo-1", "top_k": 20}
        client = OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY)
        print(f"==> Asking: {request['messages'][0]['content']}", flush=True)
        completion = client.chat.completions.create(**request, extra_body=verifiable)
        print(f"\n{completion.choices[0].message.content}\n")

        print("==> Validating the answer", flush=True)
        request, response = request | verifiable, completion.model_dump()
        honest = validate(server.url, request, response)
        print(f"As delivered: {honest['verdict']}", end=" ")
        print(f"({honest['replay']['n_honest']} draws replayed)")

        tampered = copy.deepcopy(response)
        position = tampered["choices"][0]["artifact"]["positions"][TAMPERED_POSITION]
        position["token"] = next(
            t for t in position["logprobs"] if t != position["token"]
        )
        fraud = validate(server.url, request, tampered)
        print(f"One token swapped: {fraud['verdict']}", end=" ")
        print(f"at position {fraud['replay']['fraud_position']}")
    print("\nThe server has stopped.")
    return int((honest["verdict"], fraud["verdict"]) != ("honest", "fraud"))


if __name__ == "__main__":
    sys.exit(main())
