# SPDX-License-Identifier: Apache-2.0
"""The ways to run a server. Each must write answers that it and a plain server find
honest, and is then timed beside stock vLLM run in the same way.

The answers come from a small model, since the timed one hardly heeds its context.
"""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.servers import NO_FLAG, SMALL_MODEL, Server
from tests.support.tiny_llama import save_tiny_llama
from tests.support.traffic import Json
from tools.gpu_check import answers, model, probe, servers, throughput
from tools.gpu_check.host import Host
from tools.gpu_check.outcomes import Outcome, skipped

# A model that drafts for itself with the target's numbers loses a draft only to noise.
# With other numbers, at so flat a draw, it loses most.
_FLAT_DRAWS: dict[str, Json] = {
    "an `inference_id`": {"temperature": 2.0, "top_k": 20},
    "a seed": {"temperature": 2.0} | throughput.STOCK,  # Its drafts know no filter.
}
_LEAST_KEPT = 0.5


@dataclass(frozen=True)
class Deployment:
    features: tuple[str, ...]
    """What the probe must find in use."""
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    speculates: bool = False
    cases: tuple[throughput.Case, ...] = throughput.MAIN_CASES

    def serve(
        self,
        host: Host,
        name: str,
        target: str,
        draft: str,
        *args: str,
        env: Mapping[str, str],
    ) -> AbstractContextManager[Server]:
        env = {**self.env, **env}
        if self.speculates:
            config = {
                "method": "draft_model",
                "model": draft,
                "num_speculative_tokens": 3,
                # Stock's best, which Triton's interpreter cannot verify.
                "draft_sample_method": "probabilistic" if host.cards else "greedy",
            }
            args += "--speculative-config", json.dumps(config)
            env |= {} if host.cards else servers.INTERPRETED
        return servers.serve(host, name, target, *self.args, *args, env=env)


def default(host: Host) -> Outcome:
    features = probe.COMPILED, probe.GRAPHS, probe.ASYNC
    return _check(host, Deployment(features, cases=throughput.ALL_CASES))


def speculation(host: Host) -> Outcome:
    features = probe.GRAPHS, probe.DRAFT_GRAPHS, probe.ASYNC
    return _check(host, Deployment(features, speculates=True))


def tensor_parallel(host: Host) -> Outcome:
    if len(host.cards) == 1:
        return skipped("it needs two GPUs, and there is one")
    features = probe.GRAPHS, probe.SPLIT
    return _check(host, Deployment(features, ("--tensor-parallel-size", "2")))


def fp8_kv_cache(host: Host) -> Outcome:
    if not host.cards:
        return skipped("the CPU build has no attention kernel that reads FP8")
    if host.is_before_ampere:
        return skipped("it needs compute capability 8.0")
    features = probe.GRAPHS, probe.FP8_CACHE
    return _check(host, Deployment(features, ("--kv-cache-dtype", "fp8")))


def no_waits(host: Host) -> Outcome:
    """With this variable, vLLM fails a step in which the host waits for the card."""
    if not host.cards:
        return skipped("vLLM watches for waits only on a GPU")
    env = {"VLLM_GPU_SYNC_CHECK": "error"}
    return _check(host, Deployment((probe.ASYNC,), env=env, speculates=True, cases=()))


def _check(host: Host, deployment: Deployment) -> Outcome:
    outcome = Outcome()
    with TemporaryDirectory() as folder:
        # SmolLM2's nine heads cannot be split in two.
        is_tiny = host.is_rehearsal or probe.SPLIT in deployment.features
        small = save_tiny_llama(Path(folder)) if is_tiny else SMALL_MODEL
        _check_answers(host, deployment, small, outcome)
    if deployment.cases:
        _time(host, deployment, outcome)
    return outcome


def _check_answers(
    host: Host, deployment: Deployment, small: str, outcome: Outcome
) -> None:
    count = 6 if deployment.speculates and not host.cards else 198  # Interpreted.
    length = 6 if host.is_rehearsal else 96
    # A CPU compiles for so long that only the step which is about that does.
    compiles = host.cards or probe.COMPILED in deployment.features
    args = () if compiles else ("--enforce-eager",)
    env = {"VLLM_VALIDATION_SELF_CHECK": "1"} if compiles else {}
    with deployment.serve(host, "answers", small, small, *args, env=env) as server:
        _check_features(host, deployment, server, outcome)
        if deployment.speculates:
            _check_drafts(server, max(count // 6, 2), length, outcome)
        bodies = answers.answer(server, answers.varied(count, length))
        outcome.problems += answers.not_honest(answers.validate(server, bodies), "it")

    # Only an artifact tells another server how coarsely the answer was computed.
    drawn = [body for body in bodies if body["draw"] == "contract"]
    plainly = "--enforce-eager", "--no-async-scheduling"
    with servers.serve(host, "plain", small, *plainly, env={}) as plain:
        results = answers.validate(plain, drawn)
    outcome.problems += answers.not_honest(results, "a plain server")
    outcome.notes.append(
        f"{count} answers validated, {len(drawn)} by a plain server too"
    )


def _check_features(
    host: Host, deployment: Deployment, server: Server, outcome: Outcome
) -> None:
    in_use = servers.ask_probe(server, "features_in_use")
    outcome.notes += [f"with {', '.join(in_use)}"] if in_use else []
    for feature in deployment.features:
        if feature not in in_use:
            is_excused = not host.cards and feature in probe.ONLY_ON_CARDS
            remarks = outcome.notes if is_excused else outcome.problems
            remarks.append(f"without {feature}")


def _check_drafts(server: Server, count: int, length: int, outcome: Outcome) -> None:
    """A graph that drafts from stale numbers still gives the right answers, slowly."""

    def totals() -> tuple[float, ...]:
        kinds = "accepted", "draft"
        return tuple(
            server.metric(f"vllm:spec_decode_num_{k}_tokens_total") for k in kinds
        )

    for name, fields in _FLAT_DRAWS.items():
        before = totals()
        answers.answer(server, answers.alike(count, length, fields))
        kept, drafted = (new - old for new, old in zip(totals(), before, strict=True))
        share = kept / max(drafted, 1)
        remarks = outcome.notes if share >= _LEAST_KEPT else outcome.problems
        remarks.append(f"{share:.0%} of drafts kept with {name}")


def _time(host: Host, deployment: Deployment, outcome: Outcome) -> None:
    """The servers take turns, so only one has to fit."""
    size, cases = model.size_for(host), deployment.cases
    if deployment.speculates and not host.cards:
        size = replace(size, vocabulary=0)  # The tokenizer's own, for the interpreter.
    args = *model.server_args(host), "--max-num-seqs", str(size.batch)
    with model.written(size) as target, model.written(replace(size, layers=1)) as draft:
        with deployment.serve(host, "stock", target, draft, *args, env=NO_FLAG) as peer:
            stock = [throughput.rate_of(peer, size, c, throughput.STOCK) for c in cases]
        with deployment.serve(host, "ours", target, draft, *args, env={}) as server:
            ours = [throughput.rate_of(server, size, case, {}) for case in cases]
            # The small model has shown neither this batch nor this vocabulary.
            requests = answers.alike(size.batch, size.length, throughput.TOP_P)
            results = answers.validate(server, answers.answer(server, requests))
    outcome.problems += answers.not_honest(results, f"the {size.name} server")
    ratios = throughput.compare(cases, stock, ours)
    outcome.speed = f"{throughput.span(ratios)} of stock ({size.name})"
