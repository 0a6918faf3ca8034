# SPDX-License-Identifier: Apache-2.0
"""One step of vLLM's CPU sampler: requests with an `inference_id` beside seeded ones.

Both ask for 5 logprobs, as Gonka's nodes do. The last column is the same step
with the artifact alone. Then the host's part of a step.

    python -m benchmarks.benchmark_sampler_step
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.tables import print_table
from tests.support.logit_cases import TYPICAL_RULES, step_inputs, typical_logits
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.cpu_sampler import DeterministicCPUSampler
from vllm.v1.sample.deterministic_utils import DrawRule
from vllm.v1.sample.ops.deterministic import deterministic_sample
from vllm.v1.worker.cpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.states import CPURequestState

VOCABULARY = 151_936
CPU = torch.device("cpu")


def make_step(
    sampler_cls: Any, logits: torch.Tensor, rule: DrawRule, **options: Any
) -> partial[Any]:
    """A sampler whose requests each have a one-token prompt, ready to be called."""
    size, vocabulary = logits.shape
    states = CPURequestState(size, 16, size, vocabulary, CPU)
    config = SimpleNamespace(
        reasoning_config=None, model_config=SimpleNamespace(dtype=logits.dtype)
    )
    sampler = sampler_cls(
        config, max_num_reqs=size, vocab_size=vocabulary, device=CPU, req_states=states
    )
    for index in range(size):
        states.add_request(str(index), 1, [0], 0, 8)
        params = SamplingParams(
            temperature=float(rule.temperature),
            top_p=float(rule.top_p or 1),
            top_k=rule.top_k or 0,
            seed=index,
            **options,
        )
        sampler.add_request(states.req_id_to_index[str(index)], params)
    batch = InputBatch.make_dummy(size, size, InputBuffers(size, size, CPU))
    return partial(sampler, logits, batch)


def best_milliseconds(steps: list[Callable[[], object]], seconds: float) -> list[float]:
    """The steps take turns, at least twice each."""
    times: list[list[float]] = [[] for _ in steps]
    while len(times[0]) < 2 or sum(map(sum, times)) < seconds:
        for step, samples in zip(steps, times, strict=True):
            start = time.process_time()
            step()
            samples.append(time.process_time() - start)
    return [min(samples) * 1e3 for samples in times]


def host_row(size: int, seconds: float) -> tuple[object, ...]:
    """With two tokens in the vocabulary, so that the host's work is all there is."""
    logits, rule = typical_logits(size, 2), TYPICAL_RULES["top_p 0.95"]
    stock = make_step(CPUSampler, logits, rule)
    ours = make_step(DeterministicCPUSampler, logits, rule, inference_id="bench")
    sampler: Any = ours.func
    batch = ours.args[1]

    def with_records() -> None:
        ours()
        sampler.finish_step(None, logits, batch, None).to_cpu_nonblocking().to_numpy()

    inputs = step_inputs(logits, [rule] * size)
    steps: list[Callable[[], object]] = [
        stock,
        with_records,
        partial(deterministic_sample, *inputs),
    ]
    return size, *(f"{ms * 1e3:.0f}" for ms in best_milliseconds(steps, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 64, 256])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--seconds", type=float, default=1, help="for each line")
    args = parser.parse_args()
    ours = DeterministicCPUSampler
    torch.set_num_threads(1)

    print(f"CPU ms per step on one thread, {args.dtype}, vocabulary {VOCABULARY}")
    print(
        f"{'batch':>5}  {'request':12}{'stock':>9}{'ours':>9}{'ratio':>7}{'alone':>9}"
    )
    for size in args.batch:
        logits = typical_logits(size, VOCABULARY).to(getattr(torch, args.dtype))
        for name, rule in TYPICAL_RULES.items():
            steps: list[Callable[[], object]] = [
                make_step(CPUSampler, logits, rule, logprobs=5),
                make_step(ours, logits, rule, logprobs=5, inference_id="bench"),
                make_step(ours, logits, rule, inference_id="bench"),
            ]
            steps[1]()  # compiles upstream's logprob functions
            stock, drawn, alone = best_milliseconds(steps, args.seconds)
            print(
                f"{size:5}  {name:12}{stock:9.2f}{drawn:9.2f}"
                f"{drawn / stock:7.2f}{alone:9.2f}",
                flush=True,
            )
    print()
    print_table(
        ("batch", "stock, µs", "ours with its records, µs", "of which the draw, µs"),
        [host_row(size, args.seconds) for size in (1, 256)],
    )


if __name__ == "__main__":
    main()
