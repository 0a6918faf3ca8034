# SPDX-License-Identifier: Apache-2.0
"""`measure_answer` by one prefill equals forced decode, on both runners."""

import asyncio
import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support.answers import SCHEMA
from tests.support.servers import LOCAL_ENV, SMALL_MODEL
from vllm import AsyncEngineArgs, SamplingParams
from vllm.entrypoints.openai.validation.measuring import measure_answer
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams as Grammar
from vllm.v1.deterministic.measuring.share import MIN_TOKENS_A_STEP
from vllm.v1.engine.async_llm import AsyncLLM
from vllm_verify.verdicts import CheckFailed, Reason

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("prefills")]

PROBE = "tests.v1.sample.runner_probe"
ON_CUDA = torch.cuda.is_available()
RUNNERS = {"default": {}} | ({} if ON_CUDA else {"gpu": {"TRITON_INTERPRET": "1"}})
NOISE = 1e-2 if ON_CUDA else 1e-3
LENGTH = 24
ANSWER, THINK = "<think>\n</think>\nA city:", "A city?\n<think>"
CALL = {"type": "tag", "begin": "<call>", "end": "</call>"}
TAG = {**CALL, "content": {"type": "json_schema", "json_schema": SCHEMA}}
WORDS = {"structured_outputs": Grammar(regex="([a-z]{2} [0-9])+"), "ignore_eos": True}
CASES = {
    "schema": (ANSWER, {"structured_outputs": Grammar(json=SCHEMA)}),
    "ends before min_tokens": (
        ANSWER,
        {"structured_outputs": Grammar(choice=["Oslo"]), "min_tokens": 9},
    ),
    "budget": (THINK, {"thinking_token_budget": 3, "max_tokens": 12}),
    "tag after reasoning": (
        THINK,
        {
            "structured_outputs": Grammar(
                structural_tag=json.dumps({"type": "structural_tag", "format": TAG})
            ),
            "thinking_token_budget": 2,
        },
    ),
    "preempted": (ANSWER, {**WORDS, "extra_args": {"preempt": 1}}),
    "adapter": (ANSWER, {"lora": 1, "top_p": 0.9, "max_tokens": 8}),
    "other adapter": (ANSWER, {"lora": 2, "top_p": 0.9, "max_tokens": 8}),
    "no adapter": (ANSWER, {"top_p": 0.9, "max_tokens": 8}),
}


def save_adapter(folder, seed):
    """Each changes the output layer, and the first an inner one too."""
    generator, rank, hidden = torch.Generator().manual_seed(seed), 8, 576
    inner = {"model.layers.0.self_attn.q_proj": hidden} if seed == 1 else {}
    layers = {**inner, "lm_head": 49152}
    weights = {
        f"base_model.model.{name}.lora_{half}.weight": 0.05
        * torch.randn(shape, generator=generator)
        for name, width in layers.items()
        for half, shape in (("A", (rank, hidden)), ("B", (width, rank)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj", "lm_head"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(f"adapter-{seed}", seed, str(folder))


class Engine:
    def __init__(self, llm, adapters, run):
        self.llm, self.adapters, self.run = llm, adapters, run

    def rendered(self, text, fields):
        fields = {"max_tokens": LENGTH, "seed": 1, **fields}
        lora = self.adapters.get(fields.pop("lora", None))
        prompt = self.llm.get_tokenizer().encode(text)
        return SimpleNamespace(
            engine=self.llm,
            engine_input={"type": "token", "prompt_token_ids": prompt},
            prompt_token_ids=prompt,
            params=SamplingParams(**fields),
            lora=lora,
            generate_kwargs=dict,
        )

    async def generate(self, rendered, name):
        params = rendered.params.clone()
        async for result in self.llm.generate(
            rendered.engine_input, params, name, lora_request=rendered.lora
        ):
            tokens = list(result.outputs[0].token_ids)
        return tokens

    def together(self, *calls):
        async def gather():
            return await asyncio.gather(*calls)

        return self.run(gather())

    def steps(self):
        return self.run(self.llm.collective_rpc("take_steps"))[0]


def measured(rendered, tokens, **options):
    """Every other token is left unlisted, so it lies in the tail."""
    listed = np.array([[260, t if i % 2 else -2] for i, t in enumerate(tokens)])
    return measure_answer(rendered, tokens, listed, **options)


@pytest.fixture(scope="module", params=RUNNERS)
def engine(request, tmp_path_factory):
    adapters = {i: save_adapter(tmp_path_factory.mktemp("lora"), i) for i in (1, 2)}
    env = {**LOCAL_ENV, **RUNNERS[request.param]}
    env |= {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    env |= {"PYTHONPATH": str(Path(__file__).parents[3])}
    args = AsyncEngineArgs(
        SMALL_MODEL,
        dtype="float32",
        enforce_eager=True,
        max_model_len=128,
        max_num_seqs=8,
        max_num_batched_tokens=48,
        kv_cache_memory_bytes=2**27,
        gpu_memory_utilization=0.2,
        async_scheduling=True,
        enable_lora=True,
        enable_lora_embedding_modules=True,
        max_loras=2,
        max_lora_rank=8,
        reasoning_parser="olmo3",  # Its markers are several ordinary tokens.
        scheduler_cls=f"{PROBE}.PreemptingScheduler",
        worker_extension_cls=f"{PROBE}.RunnerProbe",
    )
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        for name, value in env.items():
            patch.setenv(name, value)
        llm = AsyncLLM.from_engine_args(args)
        try:
            runner.run(llm.collective_rpc("record_steps"))
            yield Engine(llm, adapters, runner.run)
        finally:
            llm.shutdown()


def test_the_profile_holds_room_until_the_first_validation(engine):
    """It comes first, because a profile takes every slot to be unused."""

    def probe(method):
        return engine.run(engine.llm.collective_rpc(method))[0]

    assert probe("bytes_held_by_a_profile") == 2 * 64 * 49152 * 4
    engine.run(measured(engine.rendered("Hi", {}), [300]))
    assert probe("bytes_held") == 0


def test_a_prefill_agrees_with_forced_decode(engine):
    cases = {name: engine.rendered(*case) for name, case in CASES.items()}
    answers = engine.together(*map(engine.generate, cases.values(), cases))
    decodes = engine.together(
        *(
            measured(case, tokens, decode=True)
            for case, tokens in zip(cases.values(), answers, strict=True)
        )
    )
    engine.steps()
    prefills = engine.together(*map(measured, cases.values(), answers))
    assert len(engine.steps()) < LENGTH / 2

    for name, prefill, decode in zip(cases, prefills, decodes, strict=True):
        assert np.isfinite(prefill.token).all(), name
        for field in ("token", "survivors", "head", "listed"):
            ours, theirs = getattr(prefill, field), getattr(decode, field)
            np.testing.assert_allclose(ours, theirs, 1e-6, NOISE, err_msg=name)
        np.testing.assert_allclose(prefill.tail_low, decode.tail_low, atol=0.05)

    text = dict(zip(cases, engine.llm.get_tokenizer().decode(answers), strict=True))
    assert "</think>" in text["budget"]
    assert "</think><call>{" in text["tag after reasoning"]
    assert text["ends before min_tokens"] == "Oslo<|im_end|>"
    one, other, base = (measurements.head[0] for measurements in prefills[-3:])
    assert min(abs(one - base).max(), abs(other - base).max()) > 0.1


def test_a_preempted_prefill_starts_its_grammar_again(engine):
    rendered = engine.rendered(*CASES["preempted"])
    plain = engine.rendered(ANSWER, WORDS)
    tokens = engine.llm.get_tokenizer().encode("ab 1cd 2" * 10)
    engine.steps()
    preempted, whole = engine.together(
        measured(rendered, tokens), measured(plain, tokens)
    )
    fewer, more = sorted(sum(map(Counter, engine.steps()), Counter()).values())
    assert more > fewer + len(plain.prompt_token_ids)
    assert np.isfinite(whole.token).all()
    np.testing.assert_allclose(preempted.head, whole.head, atol=NOISE)


@pytest.mark.parametrize("decode", [False, True])
def test_a_token_that_the_grammar_rejects(engine, decode):
    """A prefill of several steps, so that some come after the rejection."""
    tokens = engine.llm.get_tokenizer().encode("ab 1?" + "cd 2" * 20)
    with pytest.raises(CheckFailed, match="at position 3") as caught:
        engine.run(measured(engine.rendered(ANSWER, WORDS), tokens, decode=decode))
    assert caught.value.reason is Reason.TOKEN_NOT_ALLOWED


def test_validation_and_generation_share_each_step(engine):
    fields = {"ignore_eos": True, "max_tokens": 14}
    rendered, tokens = engine.rendered("Hi", fields), list(range(300, 364))
    engine.steps()
    engine.run(measured(rendered, tokens))
    assert [sum(step.values()) for step in engine.steps()] == [48, 16]

    stream = engine.generate(rendered, "stream")
    engine.together(stream, measured(rendered, tokens), measured(rendered, tokens))
    shares = [
        sum(size for name, size in step.items() if name.startswith("validate"))
        for step in engine.steps()
        if any(name.startswith("stream") for name in step)
    ]
    # They finish while the stream goes on, and never take more than their share.
    assert set(shares) == {0, MIN_TOKENS_A_STEP}
    assert sum(shares) == 2 * len(tokens)
