# SPDX-License-Identifier: Apache-2.0
"""`LLM.generate`, and prefill against forced decode."""

import numpy as np
import pytest
import torch

from tests.support.answers import FLOAT_NOISE
from tests.support.servers import SMALL_MODEL, become_a_server
from vllm import LLM, SamplingParams
from vllm.entrypoints.openai.validation_sampling import verify_sequence
from vllm.exceptions import VLLMValidationError
from vllm.v1.deterministic.measuring.measurer import Measurer
from vllm.v1.deterministic.measuring.memory import CHUNK_POSITIONS
from vllm.v1.deterministic.params import GivenTokens, pad_ids
from vllm.v1.deterministic.step import Step
from vllm.v1.sample.deterministic_utils import TAIL, derive_chain_bound_seed
from vllm.v1.sample.measurements import Measurements
from vllm.validation.wire.artifact import read_artifact

pytestmark = pytest.mark.xdist_group("offline")

PROMPT = "The cat sat on the mat. The cat sat on the mat. The cat"
MASKED = 30  # "."
PROCESSORS = {
    "none": {},
    "repetition": {"repetition_penalty": 1.4},
    "frequency": {"frequency_penalty": 0.7},
    "presence": {"presence_penalty": -0.6},
    "bias": {"logit_bias": {260: 4.0, 335: -3.0}},
    "allowed": {"allowed_token_ids": list(range(250, 400))},
    "bad words": {"bad_words": ["mat", "sat on", "on the mat"]},
    "min_tokens": {"min_tokens": CHUNK_POSITIONS + 3, "stop_token_ids": [49000]},
}
PROCESSORS["all"] = {k: v for fields in PROCESSORS.values() for k, v in fields.items()}


@pytest.fixture(scope="module")
def llm():
    with pytest.MonkeyPatch.context() as patch:
        become_a_server(patch)
        # The default, under which a CPU's worker has a process of its own.
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
        engine = LLM(
            SMALL_MODEL,
            dtype="float32",
            enforce_eager=True,
            max_model_len=256,
            max_num_seqs=16,
            max_num_batched_tokens=200,
            kv_cache_memory_bytes=2**29,
            gpu_memory_utilization=0.2,
            masked_token_ids=[MASKED],
        )
        yield engine
        engine.llm_engine.engine_core.shutdown()


def test_generate_returns_an_artifact(llm):
    params = SamplingParams(temperature=0.8, top_k=20, seed=-1, inference_id="offline")
    ours, stock = (
        r.outputs[0] for r in llm.generate([PROMPT] * 2, [params, SamplingParams()])
    )
    assert stock.artifact is None
    positions = read_artifact(ours.artifact).positions
    assert [int(position.token) for position in positions] == list(ours.token_ids)
    seed = derive_chain_bound_seed(-1, "offline")
    result = verify_sequence(positions, seed, "0.8", None, 20, None)
    assert (result.verdict, result.n_honest) == ("honest", len(positions))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logprobs_mode": "cooked"}, "`logprobs_mode`"),
        ({"inference_id": "a b"}, "no spaces"),
    ],
)
def test_generate_refuses(llm, fields, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        llm.generate(PROMPT, SamplingParams(**{"inference_id": "a", **fields}))


@pytest.mark.slow
def test_prefill_agrees_with_forced_decode_on_every_processor(llm):
    prompt = llm.get_tokenizer().encode(PROMPT)
    length = CHUNK_POSITIONS + 6
    common = {"temperature": 1.2, "top_p": 0.97, "ignore_eos": True}
    drawing = [
        SamplingParams(**common, **fields, max_tokens=length, inference_id="p")
        for fields in PROCESSORS.values()
    ]
    answers = [r.outputs[0] for r in llm.generate([PROMPT] * len(drawing), drawing)]

    def measure(processors, in_prefill):
        prompts, batch = [], []
        for answer, fields in zip(answers, processors, strict=True):
            tokens = list(answer.token_ids)
            positions = read_artifact(answer.artifact).positions
            listed = pad_ids(
                [[int(key) for key in p.logprobs if key != TAIL] for p in positions]
            )
            params = SamplingParams(**common, **fields, max_tokens=length)
            params._given_tokens = GivenTokens(
                tokens, listed, in_prefill, params.min_tokens
            )
            if in_prefill:
                params.max_tokens, params.min_tokens = 1, 0
            prompts.append({"prompt_token_ids": prompt + tokens[:-1] * in_prefill})
            batch.append(params)
        results = llm.generate(prompts, batch)
        return [Measurements.unpack(r.outputs[0].measurements) for r in results]

    prefills = measure(PROCESSORS.values(), in_prefill=True)
    decodes = measure(PROCESSORS.values(), in_prefill=False)
    for name, prefill, decode in zip(PROCESSORS, prefills, decodes, strict=True):
        assert len(prefill.token) == length
        assert MASKED not in prefill.head_ids[np.isfinite(prefill.head)]
        for field in ("token", "survivors", "head", "listed"):
            np.testing.assert_allclose(
                getattr(prefill, field),
                getattr(decode, field),
                atol=FLOAT_NOISE,
                err_msg=name,
            )
        # Noise can move one token across top_p's edge.
        np.testing.assert_allclose(
            np.exp(prefill.tail), np.exp(decode.tail), atol=5 * FLOAT_NOISE
        )
        np.testing.assert_allclose(prefill.tail_low, decode.tail_low, atol=0.05)


def test_a_prefill_holds_one_chunk_of_logits_at_a_time():
    params, length, asked = SamplingParams(repetition_penalty=1.1), 1000, []
    listed = pad_ids([[1]] * length)
    params._given_tokens = GivenTokens([1] * length, listed, in_prefill=True)

    def logits_fn(hidden_states, slots):
        asked.append(len(hidden_states))
        return torch.zeros(len(hidden_states), 500)

    measurer, step = (
        Measurer(CHUNK_POSITIONS),
        Step(["a"], *np.array([[0], [0], [1], [9]]), np.arange(2)),
    )
    measurer.add_request(0, params)
    rows, starts = torch.zeros(length + 9, 1), np.array([0, length + 9])
    prompt = torch.ones(length + 9, dtype=torch.int32)
    measurer.measure_prefills(step, logits_fn, rows, starts, lambda _: prompt, {})
    measured = step.records.measurements["a"]
    assert (max(asked), sum(asked), len(measured)) == (CHUNK_POSITIONS, length, length)


def test_validate_takes_a_batch(llm):
    params = [
        SamplingParams(
            inference_id="a", seed=1, top_p=0.9, stop=[" the"], max_tokens=None
        ),
        SamplingParams(inference_id="b", n=2, presence_penalty=0.5),
        SamplingParams(inference_id="c", temperature=0),
    ]
    prompts = [PROMPT, {"prompt_token_ids": [260, 335]}, "Hi"]
    outputs = llm.generate(prompts, params)
    results = llm.validate(prompts, params, outputs)
    assert [(r.verdict, r.text_checked) for r in results] == [("honest", True)] * 3
    assert len(results[1].choices) == 2

    outputs[1].outputs[1].text += "!"
    results = llm.validate([*prompts[:2], "Ho"], params, outputs)
    assert [r.reason for r in results] == [None, "text_mismatch", "prompt_differs"]

    seeded = SamplingParams(seed=3, n=2)
    (result,) = llm.validate(PROMPT, seeded, llm.generate(PROMPT, seeded), draw="vllm")
    assert result.verdict == "honest"
    with pytest.raises(ValueError, match="one output"):
        llm.validate(prompts, params, outputs[:1])
