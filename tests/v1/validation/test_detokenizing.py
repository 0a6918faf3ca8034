# SPDX-License-Identifier: Apache-2.0
"""`retell` takes short cuts, and must still agree with an executor's detokenizer."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support.servers import SMALL_MODEL
from vllm.entrypoints.openai.validation import detokenizing
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine import detokenizer as upstream

TEXT = "The 狐 said: «no» 🦊🦊<|im_start|><|endoftext|> and then it ran, and ran. END"


def as_executor(tokenizer, request, tokens):
    detokenizer = upstream.IncrementalDetokenizer.from_new_request(tokenizer, request)
    texts = []
    for count, token in enumerate(tokens, 1):
        is_stop = token in request.sampling_params.stop_token_ids
        stopped = detokenizer.update([token], is_stop) or is_stop
        finished = bool(stopped) or count == len(tokens)
        texts.append(detokenizer.get_next_output_text(finished, delta=True))
        if finished:
            return tokens[:count], texts, "stop" if stopped else None


@pytest.mark.parametrize("fast", [True, False])
def test_detokenize_agrees_with_one_update_for_each_token(fast, monkeypatch):
    monkeypatch.setattr(upstream, "uses_fast_detokenizer", lambda _: fast)
    monkeypatch.setattr(detokenizing, "_MAX_HELD_CHARACTERS", 5)
    rng, reasons = random.Random(0), Counter()
    tokenizer = get_tokenizer(SMALL_MODEL)
    words = tokenizer.encode(TEXT)
    for _ in range(400):
        tokens = words[rng.randrange(len(words)) :] + rng.choices(words, k=8)
        params = SamplingParams(
            stop=rng.choice([[], [], ["END"], ["ran, and r", "🦊🦊"], ["never" * 9]]),
            stop_token_ids=rng.sample(words, rng.choice([0, 0, 1, 2])),
            min_tokens=rng.choice([0, 12]),
            include_stop_str_in_output=rng.random() < 0.5,
            skip_special_tokens=rng.random() < 0.5,
            spaces_between_special_tokens=rng.random() < 0.5,
        )
        request = SimpleNamespace(
            request_id="r",
            sampling_params=params,
            prompt_token_ids=words[: rng.randrange(1, 9)],
            prompt_embeds=None,
        )
        rendered = SimpleNamespace(
            engine=SimpleNamespace(renderer=SimpleNamespace(tokenizer=tokenizer)),
            resolved=request,
            resolved_params=params,
        )
        detokenized = detokenizing.detokenize(rendered, tokens)
        assert detokenized == as_executor(tokenizer, request, tokens), params
        reasons[detokenized.stop_reason] += 1
    assert min(reasons["stop"], reasons[None]) > 50
