# SPDX-License-Identifier: Apache-2.0
"""Rerun the experiments behind the design, on the real engine."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from benchmarks.tables import print_table
from tests.support.servers import GPT2, PLAIN_TEMPLATE, SMALL_MODEL, Server, serve
from tests.support.traffic import Json, chat_request
from vllm.v1.sample.deterministic_utils import (
    WEIGHT_SCALE,
    Sha256CounterRNG,
    derive_chain_bound_seed,
    logprobs_to_weights,
    position_seed,
    sample_categorical_weights,
)

# name -> (the model, another with the same tokenizer, server options)
FAMILIES = {
    "GPT-2": (GPT2, "distilbert/distilgpt2", ("--chat-template", PLAIN_TEMPLATE)),
    "SmolLM2-135M": (SMALL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", ()),
}
PUBLISHED = {
    "Float weights, temperatures 0.3 to 1.3: honest draws rejected": "14-77%",
    "Float weights and numeric order: rejected": "70%",
    "Only the weights fixed: rejected": "39-59%",
    "Only the order fixed: rejected": "32-57%",
    "Both fixed: rejected": "0%",
    "Logprobs recomputed in another batch, float32: draws flipped": "0-8%",
    "The same, bfloat16": "0-8%",
    "Logprobs of a bfloat16 answer recomputed in float32: draws flipped": "",
    "Mass outside a fixed top 256, temperature 1: mean (worst position)": "7-33%",
    "MAE of the wrong model over that of honest bfloat16": "40-65 times",
}
TEMPERATURES = (0.3, 0.7, 1.0, 1.3)

Logprobs = Mapping[str, str | float]
Weigh = Callable[[Logprobs, str], Mapping[str, int]]


def float_weights(logprobs: Logprobs, temperature: str) -> dict[str, int]:
    """The obvious code: a float32 softmax, scaled and rounded."""
    scaled = np.array(list(logprobs.values()), np.float32) / np.float32(temperature)
    exps = np.exp(scaled - scaled.max())
    weights = np.rint(exps / exps.sum() * WEIGHT_SCALE).astype(int).tolist()
    return dict(zip(logprobs, weights, strict=True))


def mismatch_rate(
    batch: Sequence[Json],
    answers: Sequence[list[Json]],
    weigh: Weigh = logprobs_to_weights,
    order: Callable[[str], str | int] = str,
) -> float:
    """How often drawing this way gives another token than the one reported."""
    outcomes = []
    for request, positions in zip(batch, answers, strict=True):
        base = derive_chain_bound_seed(request["seed"], request["inference_id"])
        for index, position in enumerate(positions):
            weights = weigh(position["logprobs"], repr(request["temperature"]))
            keys = sorted(weights, key=order)
            rng = Sha256CounterRNG.from_seed_string(position_seed(base, index))
            drawn = keys[sample_categorical_weights([weights[k] for k in keys], rng)]
            outcomes.append(drawn != position["token"])
    return float(np.mean(outcomes))


def requests_at(temperature: float, count: int = 8, **fields: object) -> list[Json]:
    rng = random.Random(temperature)
    common = {"temperature": temperature, "max_tokens": 48, "ignore_eos": True}
    return [chat_request(rng, **common, **fields) for _ in range(count)]


def positions_of(responses: Sequence[Json]) -> list[list[Json]]:
    return [r["choices"][0]["artifact"]["positions"] for r in responses]


def recomputed_flips(
    server: Server, batch: list[Json], answers: list[list[Json]]
) -> str:
    def enforce(request: Json, positions: list[Json]) -> Json:
        tokens = [
            {"token": p["token"], "top_tokens": [*p["logprobs"]]} for p in positions
        ]
        fields = {
            "logprobs": True,
            "top_logprobs": 21,
            "return_tokens_as_token_ids": True,
        }
        return {**request, **fields, "enforced_tokens": {"tokens": tokens}}

    def read(entry: Json) -> Json:
        logprobs = {
            t["token"].partition(":")[2]: t["logprob"] for t in entry["top_logprobs"]
        }
        return {"token": entry["token"].partition(":")[2], "logprobs": logprobs}

    again = server.chat_all(list(map(enforce, batch, answers)), at_once=3)
    recomputed = [
        list(map(read, r["choices"][0]["logprobs"]["content"])) for r in again
    ]
    return f"{mismatch_rate(batch, recomputed):.1%}"


def mass_outside_top_256(server: Server) -> str:
    responses = server.chat_all(requests_at(1.0, logprobs=True, top_logprobs=256))
    lost = [
        1 - np.exp([t["logprob"] for t in entry["top_logprobs"]]).sum()
        for response in responses
        for entry in response["choices"][0]["logprobs"]["content"]
    ]
    return f"{np.mean(lost):.0%} ({max(lost):.0%})"


def measure_family(model: str, wrong: str, options: Sequence[str]) -> Iterator[str]:
    """One figure for each row of PUBLISHED."""

    def start(name: str, dtype: str) -> AbstractContextManager[Server]:
        return serve(*options, "--dtype", dtype, "--max-logprobs", "256", model=name)

    batches = {t: requests_at(t, top_k=20) for t in TEMPERATURES}
    batch = batches[1.0]
    with start(wrong, "float32") as server:
        by_wrong_model = server.chat_all(batch)
    with start(model, "bfloat16") as server:
        by_bfloat16 = server.chat_all(batch)
        bfloat16_flips = recomputed_flips(server, batch, positions_of(by_bfloat16))

    with start(model, "float32") as server:
        answers = {t: positions_of(server.chat_all(b)) for t, b in batches.items()}
        rates = [mismatch_rate(batches[t], answers[t], float_weights) for t in batches]
        yield f"{100 * min(rates):.0f}-{max(rates):.0%}"
        variants: tuple[tuple[Weigh, Callable[[str], str | int]], ...] = (
            (float_weights, int),
            (logprobs_to_weights, int),
            (float_weights, str),
            (logprobs_to_weights, str),
        )
        for weigh, order in variants:
            yield f"{mismatch_rate(batch, answers[1.0], weigh, order):.0%}"
        yield recomputed_flips(server, batch, answers[1.0])
        yield bfloat16_flips
        yield recomputed_flips(server, batch, positions_of(by_bfloat16))
        yield mass_outside_top_256(server)
        wrong_mae, honest_mae = (
            np.mean(
                [r["distance"]["mae"] for r in server.validate_all(batch, responses)]
            )
            for responses in (by_wrong_model, by_bfloat16)
        )
        yield f"{wrong_mae / honest_mae:.0f} times ({wrong_mae:.2f} / {honest_mae:.3f})"


def main() -> None:
    columns = [list(measure_family(*family)) for family in FAMILIES.values()]
    print_table(
        ("experiment", "published", *FAMILIES),
        zip(PUBLISHED, PUBLISHED.values(), *columns, strict=True),
    )


if __name__ == "__main__":
    main()
