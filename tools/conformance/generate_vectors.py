# SPDX-License-Identifier: Apache-2.0
"""Writes the conformance vectors from the `decimal` specification.

python -m tools.conformance.generate_vectors
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tests.support.documents import Json
from tools.conformance import contract_vectors as inputs
from tools.conformance.document_vectors import DOCUMENTS, RESPONSES
from vllm.entrypoints.openai.validation_sampling import mae_distance, verify_sequence
from vllm.v1.sample import deterministic_utils as contract
from vllm.v1.sample.deterministic_utils import DrawRule, Sha256CounterRNG
from vllm.validation.replay import validate_offline
from vllm.validation.seeds import choice_domain, derive_choice_seed, derive_stock_seed
from vllm.validation.wire.answer import read_answer
from vllm.validation.wire.answer_digest import answer_digest
from vllm.validation.wire.positions import Position
from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.document import decode_document

VECTOR_FILE = Path(__file__).parents[2] / "tests/v1/validation/conformance_vectors.json"
REFERENCE_SEED = "reference_seed_v1"


def weight_case(name: str, logprobs: Json, rule: DrawRule, seed: str = "s|0") -> Json:
    case = {"name": name, "logprobs": logprobs, **vars(rule), "seed_str": seed}
    rng = Sha256CounterRNG.from_seed_string(seed)
    try:
        weights = contract.logprobs_to_weights(logprobs, **vars(rule))
        token = contract.decimal_sample_from_logprobs(logprobs, rng, **vars(rule))
        results: Sequence[Any] = weights, sum(weights.values()), token
    except ValueError:
        results = None, None, None
    names = "expected_weights", "expected_weight_sum", "expected_token"
    return case | dict(zip(names, results, strict=True))


def sequence_case(answer: inputs.Answer) -> Json:
    gates: Json = {
        "contract_version": answer.contract_version,
        "seed_domain": answer.seed_domain,
        "greedy": answer.rule.greedy,
    }
    positions = [Position(*position) for position in answer.positions]
    result = verify_sequence(positions, "s", **vars(answer.rule), **gates, native=False)
    counts = "verdict", "fraud_position", "n_honest", "n_inconclusive"
    return {
        "name": answer.name,
        "base_seed": "s",
        **gates,
        **vars(answer.rule),
        "positions": [{"logprobs": lp, "reported_token": t} for t, lp in positions],
        "expected": {name: getattr(result, name) for name in counts},
    }


def document_case(name: str, body: Json | bytes) -> Json:
    if isinstance(body, bytes):
        case, data = {"name": name, "body_hex": body.hex()}, body
    else:
        case, data = {"name": name, "body": body}, json.dumps(body).encode()  # type: ignore[dict-item]
    try:
        result = validate_offline(decode_document(data))
    except BadRequest:
        return {**case, "expected": None}
    fields = {"verdict", "reason", "fault", "digest", "replay"}
    if result.unchecked:
        fields.add("unchecked")
    return {**case, "expected": result.model_dump(mode="json", include=fields)}


def digest_case(name: str, response: Any) -> Json:
    try:
        digest = answer_digest(read_answer(response)).hex()
    except CheckFailed:
        digest = None
    return {"name": name, "response": response, "expected_digest": digest}


def _categorical_case(name: str, weights: list[int]) -> Json:
    rng = Sha256CounterRNG.from_seed_string(REFERENCE_SEED)
    try:
        index = contract.sample_categorical_weights(weights, rng)
    except ValueError:
        index = None
    case = {"name": name, "weights": weights, "seed_str": REFERENCE_SEED}
    return {**case, "expected_index": index}


def _draws_below(n: int, count: int) -> list[int]:
    rng = Sha256CounterRNG.from_seed_string(REFERENCE_SEED)
    return [contract.uint64_below(rng, n) for _ in range(count)]


def build_vectors() -> Json:
    return {
        "contract_version": contract.CONTRACT_1_1,
        "decimal": {"prec": 10, "rounding": "ROUND_HALF_EVEN"},
        "weight_scale": contract.WEIGHT_SCALE,
        "rng_reference": {
            "seed": REFERENCE_SEED,
            "first_u64": contract.iter_u64(REFERENCE_SEED, 4),
        },
        "float_to_string": [
            {"description": description, "repr": contract.decimal_text(value)}
            for description, value in inputs.FLOATS.items()
        ],
        "uint64_below": {
            "seed": REFERENCE_SEED,
            "count": 6,
            "cases": [{"n": n, "draws": _draws_below(n, 6)} for n in inputs.BOUNDS],
        },
        "seed_derivation": {
            "domain_tag": contract.SEED_DOMAIN,
            "accept": [
                {
                    "user_seed": seed,
                    "inference_id": name,
                    "expected_seed": contract.derive_chain_bound_seed(seed, name),
                }
                for seed, name in inputs.SEEDS
            ],
            "reject_inference_id": [
                {"inference_id": name, "reason": reason}
                for reason, name in inputs.BAD_INFERENCE_IDS.items()
            ],
        },
        "stock_seeds": [
            {
                "user_seed": seed,
                "inference_id": name,
                "expected_seed": derive_stock_seed(seed, name),
            }
            for seed, name in inputs.SEEDS
        ],
        "choice_seeds": [
            {
                "base_seed": (base := contract.derive_chain_bound_seed(7, "chain-abc")),
                "index": index,
                "expected_domain": choice_domain(index),
                "expected_seed": derive_choice_seed(base, index),
            }
            for index in (0, 1, 2, 10, 1023)
        ],
        "categorical_cases": [_categorical_case(*c) for c in inputs.WEIGHTS.items()],
        "cases": [weight_case(*position) for position in inputs.positions()],
        "sequence_cases": [sequence_case(answer) for answer in inputs.answers()],
        "distance_cases": [
            {
                "name": name,
                "executor": executor,
                "validator": validator,
                "expected_mae": mae_distance(executor, validator),
            }
            for name, (executor, validator) in inputs.DISTANCES.items()
        ],
        "digest_cases": [digest_case(*item) for item in RESPONSES.items()],
        "document_cases": [document_case(d.name, d.body) for d in DOCUMENTS],
    }


def render(vectors: Json) -> str:
    """One vector on each line, so that a change to one is a one-line diff."""

    def sections() -> Iterator[str]:
        for name, section in vectors.items():
            if isinstance(section, list):
                lines = ",\n".join(f"  {json.dumps(case)}" for case in section)
                yield f' "{name}": [\n{lines}\n ]'
            else:
                yield f' "{name}": {json.dumps(section)}'

    return "{\n" + ",\n".join(sections()) + "\n}\n"


if __name__ == "__main__":
    VECTOR_FILE.write_text(render(build_vectors()))
