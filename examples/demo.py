# SPDX-License-Identifier: Apache-2.0
"""Serve a small model, then validate an honest answer and a tampered one."""

import copy
import sys
from pathlib import Path

from openai import OpenAI

sys.path.append(str(Path(__file__).resolve().parents[1]))

from tests.support.servers import API_KEY, SMALL_MODEL, serve  # noqa: E402

TAMPERED_POSITION = 5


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
        honest = server.validate(request, response)
        print(f"As delivered: {honest['verdict']}", end=" ")
        print(f"({honest['replay']['n_honest']} draws replayed)")

        tampered = copy.deepcopy(response)
        position = tampered["choices"][0]["artifact"]["positions"][TAMPERED_POSITION]
        position["token"] = next(
            t for t in position["logprobs"] if t != position["token"]
        )
        fraud = server.validate(request, tampered)
        print(f"One token swapped: {fraud['verdict']}", end=" ")
        print(f"at position {fraud['replay']['fraud_position']}")
    print("\nThe server has stopped.")
    return int((honest["verdict"], fraud["verdict"]) != ("honest", "fraud"))


if __name__ == "__main__":
    sys.exit(main())
