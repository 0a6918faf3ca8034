# SPDX-License-Identifier: Apache-2.0
"""An honest answer by stock vLLM's seeded draw, from random logits."""

import json
from typing import Any

import numpy as np
import torch

from tests.support.traffic import Json
from vllm.entrypoints.openai.validation.adapter import Rendered
from vllm.entrypoints.openai.validation.retelling import retell
from vllm.v1.deterministic.measuring.lists import measure_lists
from vllm.v1.deterministic.params import GivenTokens
from vllm.v1.sample.ops.stock_noise import noise_keys, stock_noise

# The host's work does not depend on the vocabulary's size. Special tokens come first.
_FIRST_WORD, _WIDTH = 300, 8192


class StockAnswer:
    def __init__(self, rendered: Rendered, length: int) -> None:
        self._rendered = rendered
        self._logits = 5 * torch.randn(length, _WIDTH, generator=torch.manual_seed(0))
        self._logits[:, :_FIRST_WORD] = -50
        seed, prompt = rendered.params.seed or 0, rendered.prompt_token_ids
        keys = torch.from_numpy(noise_keys(seed, len(prompt), length))
        scores = self._logits + stock_noise(keys, _WIDTH)
        self._tokens = scores.argmax(1, keepdim=True)

    def body(self, request: Json) -> bytes:
        tokens, prompt = self._tokens[:, 0].tolist(), self._rendered.prompt_token_ids
        texts, count = retell(self._rendered, tokens).texts, len(tokens)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}

        def completion(kind: str, is_last: bool, **choice: Any) -> Json:
            choice |= {"index": 0, "logprobs": None}
            choice["finish_reason"] = "length" if is_last else None
            return {
                "id": "chatcmpl-a6947b459f4bccd5",
                "object": kind,
                "created": 1798180836,
                "model": self._rendered.engine.model_config.served_model_name,
                "choices": [choice],
                **({"usage": usage} if is_last else {}),
            }

        message = {"role": "assistant", "content": "".join(texts)}
        response: Any = completion(
            "chat.completion", True, message=message, token_ids=tokens
        )
        if request["stream"]:
            response = [
                completion(
                    "chat.completion.chunk",
                    i == count - 1,
                    delta={"content": texts[i]},
                    token_ids=tokens[i : i + 1],
                )
                for i in range(count)
            ]
        body = {"request": request, "response": response, "draw": "vllm"}
        return json.dumps(body, separators=(",", ":")).encode()

    def measure(self, given: GivenTokens) -> np.ndarray:
        return measure_lists(self._logits, self._tokens).numpy()
