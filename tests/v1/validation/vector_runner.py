# SPDX-License-Identifier: Apache-2.0
"""Python's twin of `detsample conformance`.

With --contract-only it leaves out whole documents, and needs only the standard
library:

    python -S -m tests.v1.validation.vector_runner --contract-only FILE
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.support import native_weights
from vllm.entrypoints.openai.validation_sampling import mae_distance, verify_sequence
from vllm.v1.sample import deterministic_utils as contract
from vllm.validation.seeds import choice_domain, derive_choice_seed, derive_stock_seed

RULE = "temperature", "top_p", "top_k", "min_p"
GATES = "contract_version", "seed_domain", "greedy"
DOCUMENT_SECTIONS = "digest_cases", "document_cases"

rng = contract.Sha256CounterRNG.from_seed_string


def or_none(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except ValueError:
        return None


def pick(case, names):
    return {name: case[name] for name in names}


def decimal(section):
    yield "context", {"prec": 10, "rounding": "ROUND_HALF_EVEN"}, section


def weight_scale(section):
    yield "scale", contract.WEIGHT_SCALE, section


def rng_reference(section):
    draws = section["first_u64"]
    yield section["seed"], contract.iter_u64(section["seed"], len(draws)), draws


def float_to_string(section):
    for case in section:
        text = contract.decimal_text(float(case["repr"]))
        yield case["description"], text, case["repr"]


def uint64_below(section):
    for case in section["cases"]:
        source = rng(section["seed"])
        draws = [contract.uint64_below(source, case["n"]) for _ in case["draws"]]
        yield case["n"], draws, case["draws"]


def seed_derivation(section):
    derive = contract.derive_chain_bound_seed
    yield "domain_tag", contract.SEED_DOMAIN, section["domain_tag"]
    for case in section["accept"]:
        seed = derive(case["user_seed"], case["inference_id"])
        yield case["inference_id"], seed, case["expected_seed"]
    for case in section["reject_inference_id"]:
        yield case["reason"], or_none(derive, 0, case["inference_id"]), None


def stock_seeds(section):
    for case in section:
        seed = derive_stock_seed(case["user_seed"], case["inference_id"])
        yield case["inference_id"], seed, case["expected_seed"]


def choice_seeds(section):
    for case in section:
        index = case["index"]
        got = choice_domain(index), derive_choice_seed(case["base_seed"], index)
        yield index, got, (case["expected_domain"], case["expected_seed"])


def categorical_cases(section):
    for case in section:
        arguments = case["weights"], rng(case["seed_str"])
        index = or_none(contract.sample_categorical_weights, *arguments)
        yield case["name"], index, case["expected_index"]


def cases(section):
    for case in section:
        logprobs, rule = case["logprobs"], pick(case, RULE)
        weights = or_none(native_weights.logprobs_to_weights, logprobs, **rule)
        token = or_none(
            contract.decimal_sample_from_logprobs,
            logprobs,
            rng(case["seed_str"]),
            **rule,
        )
        got = {
            "expected_weights": weights,
            "expected_weight_sum": weights and sum(weights.values()),
            "expected_token": token,
        }
        yield case["name"], got, pick(case, got)


def sequence_cases(section):
    for case in section:
        tokens = [
            SimpleNamespace(token=p["reported_token"], logprobs=p["logprobs"])
            for p in case["positions"]
        ]
        result = verify_sequence(tokens, case["base_seed"], **pick(case, RULE + GATES))
        yield case["name"], pick(vars(result), case["expected"]), case["expected"]


def distance_cases(section):
    for case in section:
        distance = mae_distance(case["executor"], case["validator"])
        yield case["name"], distance, case["expected_mae"]


def digest_cases(section):
    from tools.conformance.generate_vectors import digest_case

    for case in section:
        got = digest_case(case["name"], case["response"])
        yield case["name"], got["expected_digest"], case["expected_digest"]


def document_cases(section):
    from tools.conformance.generate_vectors import document_case

    for case in section:
        body = case["body"] if "body" in case else bytes.fromhex(case["body_hex"])
        got = document_case(case["name"], body)
        yield case["name"], got["expected"], case["expected"]


SECTIONS = {
    check.__name__: check
    for check in (
        *(decimal, weight_scale, rng_reference, float_to_string, uint64_below),
        *(seed_derivation, categorical_cases, cases, sequence_cases, distance_cases),
        *(stock_seeds, choice_seeds, digest_cases, document_cases),
    )
}


def conformance(path, contract_only=False):
    """Return an exit status and the lines that the Go command would print."""
    left_out = {"contract_version", *(DOCUMENT_SECTIONS if contract_only else ())}
    passed, failures = 0, []
    for title, section in json.loads(Path(path).read_bytes()).items():
        for name, got, want in () if title in left_out else SECTIONS[title](section):
            passed += got == want
            if got != want:
                failures.append(f"FAIL {title} {name!r}\n  got  {got}\n  want {want}\n")
    summary = f"{passed} passed, {len(failures)} failed\n"
    return int(bool(failures)), "".join(failures) + summary


if __name__ == "__main__":
    status, output = conformance(sys.argv[-1], "--contract-only" in sys.argv)
    print(output, end="")
    sys.exit(status)
