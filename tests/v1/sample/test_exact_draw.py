# SPDX-License-Identifier: Apache-2.0
"""The native pipeline against `decimal`, from Python dicts."""

import json
import math
import random
import struct
import sys
import threading
from decimal import Context, Decimal, localcontext
from types import MappingProxyType, SimpleNamespace

import pytest

from tests.support import native_weights
from tests.v1.sample.native_build import ROOT, needs_native
from tools.conformance import corpus
from vllm.entrypoints.openai import validation_sampling
from vllm.entrypoints.openai.validation_sampling import verify_sequence
from vllm.v1.sample import deterministic_utils as spec
from vllm.v1.sample import exact_draw
from vllm.v1.sample.deterministic_utils import TAIL, DrawRule
from vllm.v1.sample.exact_draw import core, draw_tokens
from vllm_verify.verdicts import Verdict

pytestmark = needs_native

DIGESTS = json.loads((ROOT / "tests/v1/validation/corpus_digests.json").read_text())
TWO = {"1": "-0.5", "2": "-1.5"}


def decimal_draw(logprobs, rule, base_seed, position):
    rng = spec.Sha256CounterRNG.from_seed_string(
        spec.position_seed(base_seed, position)
    )
    return spec.decimal_sample_from_logprobs(
        logprobs, rng, rule.temperature, rule.top_p, rule.top_k, rule.min_p
    )


def assert_native_agrees(logprobs, rule):
    """`draw_tokens` has no fallback, so this also shows that nothing was declined."""
    expected = decimal_draw(logprobs, rule, "seed", 3)
    assert draw_tokens([logprobs], rule, "seed", 3, True) == [expected], (
        logprobs,
        rule,
    )
    arguments = logprobs, rule.temperature, rule.top_p, rule.top_k, rule.min_p
    weights = native_weights.logprobs_to_weights(*arguments)
    assert list(weights.items()) == list(spec.logprobs_to_weights(*arguments).items())
    return weights


@pytest.mark.parametrize(
    "count", [20_000, pytest.param(corpus.FULL_COUNT, marks=pytest.mark.slow)]
)
def test_corpus_digest(count):
    assert corpus.digest(corpus.native_outcomes(count)) == DIGESTS[str(count)]


@pytest.mark.slow
def test_corpus_digest_comes_from_decimal():
    assert corpus.digest(corpus.decimal_outcomes(20_000)) == DIGESTS["20000"]


def test_filters_on_and_beside_their_edges():
    rng, ten = random.Random(1), Context(prec=10)
    for _ in range(60):
        logprobs = {str(t): f"{-4 * rng.random():.6f}" for t in range(1, 7)}
        with localcontext(ten):
            highest = max(map(Decimal, logprobs.values()))
            exps = [(Decimal(value) - highest).exp() for value in logprobs.values()]
            probs = sorted((e / sum(exps) for e in exps), reverse=True)
            edges = {"top_p": sum(probs[:3]), "min_p": probs[2] / probs[0]}
        for name, edge in edges.items():
            sizes = set()
            for offset in "-3e-9", "-1e-10", "-1e-25", "0", "1e-25", "1e-10", "3e-9":
                rule = DrawRule("1", **{name: str(edge + Decimal(offset))})
                sizes.add(len(assert_native_agrees(logprobs, rule)))
            assert len(sizes) == 2


def test_bfloat16_ties_at_every_temperature():
    rng = random.Random(2)
    for hundredths in range(1, 201):
        ids = rng.sample(range(1200), 24)
        logprobs = {str(t): -1.0 - rng.randrange(6) / 128 for t in ids}
        rule = DrawRule(repr(hundredths / 100), "0.8", rng.randrange(1, 25))
        assert_native_agrees(logprobs, rule)


@pytest.mark.parametrize(
    "rule",
    [
        DrawRule("1e-999"),
        DrawRule("9" * 27 + "e999"),
        DrawRule("0.01", top_k=5),
        DrawRule("1", top_k=-1),
        DrawRule("1", top_k=10**30),
        *(DrawRule("1", top_p=p) for p in ("0", "-1", "1", "7", "5e-324")),
        *(DrawRule("1", min_p=p) for p in ("0", "-0.0", "-1", "1", "7", "1e-999")),
    ],
)
def test_extreme_but_well_formed_input(rule):
    values = ["-0", "-1e-999", "-inf", "-9999", -3, -math.inf, "-2200", "-1e999"]
    values += ["-0." + "123456789" * 3, "-2000000", "-2100000", "-3000000"]
    ids = ["0", "1", "10", "100", "9", "9999999999", "1000000000", TAIL, *"2345"]
    assert_native_agrees(dict(zip(ids, values, strict=True)), rule)
    assert_native_agrees({"5": "9" * 32, "6": "9" * 31 + "8", "7": "1e999"}, rule)


def test_floats_are_read_as_their_repr():
    rng = random.Random(3)
    floats = [2.0**e for e in range(-1074, 1024)] + [1e23, 9007199254740993.0, -0.0]
    floats += struct.unpack("20000d", rng.randbytes(160_000))
    # Few bits, so the shortest digits are often a tie between two candidates.
    floats += [-rng.getrandbits(24) / 2 ** rng.randrange(16, 28) for _ in range(40_000)]
    floats = [value for value in floats if math.isfinite(value)]

    def parsed(values):
        lists = tuple({"1": value} for value in values)
        entries = core.pack(lists, (("1", None, None, None),) * len(lists), False)[1]
        return list(struct.iter_unpack("=Qqqi?3x", entries))

    assert parsed(floats) == parsed(map(repr, floats))
    assert all(name for name, *_ in parsed(floats))


def test_seeds_of_every_length_across_hash_blocks():
    flat = {str(token): "-1" for token in range(16)}
    for length in range(200):
        seed, position = "é" * (length % 2) + "s" * length, 7 ** (length % 22)
        expected = decimal_draw(flat, DrawRule("1"), seed, position)
        assert draw_tokens([flat], DrawRule("1"), seed, position, False) == [expected]


DECLINED = [
    ({}, DrawRule("1")),
    ({"1": "-inf"}, DrawRule("1")),
    ({"1": "0", "2": "-2302590"}, DrawRule("1")),
    ({str(t): "-1" for t in range(257)}, DrawRule("1")),
    (MappingProxyType(TWO), DrawRule("1")),
    *(({**TWO, key: "-1"}, DrawRule("1")) for key in ("01", "", "1" * 11, "\ud800")),
    *(
        ({**TWO, "3": value}, DrawRule("1"))
        for value in ("nan", "inf", math.nan, math.inf, None, True, 10**20, "\ud800")
    ),
    *((TWO, DrawRule(t)) for t in ("0", "-1", "x", None)),
    (TWO, DrawRule("1", top_p="")),
    (TWO, DrawRule("1", min_p="-inf")),
    (TWO, DrawRule("1", top_k=True)),
]


@pytest.mark.parametrize(("logprobs", "rule"), DECLINED)
def test_what_is_declined_gets_decimals_answer(logprobs, rule):
    def outcome(function):
        try:
            return function(
                logprobs, rule.temperature, rule.top_p, rule.top_k, rule.min_p
            )
        except ValueError as error:
            return str(error)

    assert draw_tokens([logprobs], rule, "seed", 0, True) == [None]
    assert outcome(native_weights.logprobs_to_weights) == outcome(
        spec.logprobs_to_weights
    )


def honest_answer(length, version):
    rule = spec.get_contract(version).replay_rule(DrawRule("0.9", "0.95", 6))
    answer = []
    for position in range(length):
        logprobs = dict(list(corpus.generate(position)[0].items())[:8])
        if version == spec.CONTRACT_1_0:
            logprobs.pop(TAIL, None)
        token = decimal_draw(logprobs, rule, "base", position).replace(
            TAIL, "987654321"
        )
        answer.append(SimpleNamespace(token=token, logprobs=logprobs))
    return answer


def replay(answer, version, base_seed="base", **options):
    return verify_sequence(
        iter(answer),
        base_seed,
        "0.9",
        "0.95",
        6,
        None,
        contract_version=version,
        **options,
    )


@pytest.mark.parametrize("version", [c.version for c in spec.CONTRACTS])
def test_verify_sequence_is_the_same_on_both_paths(version):
    rng, honest, verdicts = random.Random(4), honest_answer(300, version), set()
    edits = [{"token": token} for token in ("5", TAIL, "01", None, [])]
    edits += [{"logprobs": logprobs} for logprobs, _ in DECLINED[:13]]
    edits += [{"logprobs": value} for value in (None, [1], {1: "-1"}, {TAIL: "0"})]
    for edit in edits:
        answer = list(honest)
        for position in rng.randrange(255), rng.choice([255, 256, 299]):
            answer[position] = SimpleNamespace(**{**vars(honest[position]), **edit})
        result = replay(answer, version)
        assert result == replay(answer, version, native=False)
        verdicts.add(result.verdict)
    assert verdicts == {Verdict.HONEST, Verdict.FRAUD}
    assert replay(honest, version, "\ud800").verdict is Verdict.INCONCLUSIVE


@pytest.mark.parametrize("version", [c.version for c in spec.CONTRACTS])
def test_each_path_runs_without_the_other(version, monkeypatch):
    answer = honest_answer(600, version)
    with monkeypatch.context() as patch:
        patch.delattr(validation_sampling, "verify_position")
        assert replay(answer, version).n_honest == 600
    monkeypatch.setattr(exact_draw, "core", None)
    assert replay(answer, version, native=False).n_honest == 600
    monkeypatch.setattr(exact_draw, "NATIVE", False)
    assert replay(answer, version).n_honest == 600


def test_drawing_releases_the_gil():
    lists = ({str(t): f"-{t}e-2" for t in range(256)},) * 1000
    packed = core.pack(lists, (("1", None, None, None),) * len(lists), False)
    drawing, seen = threading.Event(), []
    watcher = threading.Thread(target=lambda: seen.append(drawing.wait()))
    watcher.start()
    # With no forced switch, the watcher runs only if the draw lets it.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        drawing.set()
        for _ in range(100):
            if not seen:
                core.draw_packed(*packed, b"seed", 0)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        watcher.join()
