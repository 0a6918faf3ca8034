# SPDX-License-Identifier: Apache-2.0
"""Each native operation against `decimal`, to the last digit."""

import os
import random
import subprocess
from decimal import Context, Decimal, localcontext
from pathlib import Path

import pytest

from tests.v1.sample.native_build import HARNESS, SANITIZERS, compile_cpp
from vllm.v1.sample.deterministic_utils import WEIGHT_SCALE, is_decimal

TEN = Context(prec=10, Emin=-999999)
WIDE = Context(prec=70, Emin=-9999999)
BUILDS = {
    "sanitized": SANITIZERS,
    "fast math": ["-O3", "-march=native", "-ffast-math", "-ffp-contract=fast"],
}
HARD_EXP = [
    line.split()[0]
    for line in Path(__file__)
    .with_name("hard_exp_arguments.txt")
    .read_text()
    .split("\n")
    if line.startswith("-")
]


@pytest.fixture(scope="module", params=BUILDS)
def probe(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("probe") / "probe"
    compile_cpp(program, HARNESS / "decimal_probe.cpp", *BUILDS[request.param])

    def run(operation, pairs):
        lines = "".join(f"{operation}\t{a}\t{b}\n" for a, b in pairs)
        # The leak checker needs ptrace, which containers often forbid. An engine
        # started in this process sets LD_PRELOAD, and ASan must be loaded first.
        env = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0", "LD_PRELOAD": ""}
        output = subprocess.check_output(program, input=lines.encode(), env=env)
        return [Decimal(line) for line in output.decode().split()]

    return run


@pytest.fixture
def rng():
    with localcontext(WIDE):
        yield random.Random(0)


def number(rng, digits=10, exponents=(-12, 2)):
    """Rich in runs of 0 and 9, and in a final 5: carries, borrows and ties."""
    alphabet = rng.choice(["0123456789", "0123456789", "0", "9", "09", "05", "0001"])
    body = "".join(
        rng.choices(alphabet, k=rng.choice([digits - 1, rng.randrange(digits)]))
    )
    if body and rng.random() < 0.3:
        body = body[:-1] + "5"
    return Decimal(f"{rng.choice('1123456789')}.{body}e{rng.randint(*exponents)}")


def check(probe, operation, pairs, expected):
    for pair, actual in zip(pairs, probe(operation, pairs), strict=True):
        assert actual == expected(*pair), (operation, pair)


def count_ties(exact_results):
    digits = (result.normalize().as_tuple().digits for result in exact_results)
    return sum(len(d) == 11 and d[-1] == 5 for d in digits)


def near_tie(rng):
    return Decimal(rng.randrange(10**9, 10**10) * 10 + 5).scaleb(rng.randint(-14, -8))


def test_add(probe, rng):
    signs = (1, -1)
    pairs = [
        (number(rng) * rng.choice(signs), number(rng) * rng.choice(signs))
        for _ in range(20_000)
    ]
    pairs += [(a, b) for a, _ in pairs[:200] for b in (0, -a, TEN.next_plus(-a))]
    pairs += [(0, 0), (1, Decimal("-5e-11")), (1, Decimal("-5.000000001e-11"))]
    assert count_ties(Decimal(a) + b for a, b in pairs) > 200
    check(probe, "add", pairs, TEN.add)


def test_divide(probe, rng):
    pairs = [
        (-number(rng, rng.choice([10, 17, 25])), number(rng, rng.choice([2, 10, 25])))
        for _ in range(10_000)
    ]
    for _ in range(2000):
        divisor = number(rng, rng.choice([2, 12]))
        tie = near_tie(rng) * divisor
        hair = Decimal(1).scaleb(tie.adjusted() - 23)
        pairs += [((tie + k * hair).normalize(), divisor) for k in (-1, 0, 1)]
    pairs += [(0, 3), (10**32 - 1, 10**32 - 2), (10**32 - 2, 10**32 - 1)]
    pairs += [(10**31 + 5 * 10**21 + k, 1) for k in (-1, 0, 1)]
    pairs = [(a, b) for a, b in pairs if is_decimal(str(a)) and is_decimal(str(b))]
    assert count_ties(Decimal(a) / b for a, b in pairs) > 1500
    check(probe, "divide", pairs, TEN.divide)


def test_multiply(probe, rng):
    pairs = [(number(rng), number(rng, rng.choice([2, 17, 24]))) for _ in range(10_000)]
    for _ in range(1000):
        factor = Decimal(2 ** rng.randrange(10))
        tie = near_tie(rng) / factor
        hair = Decimal(1).scaleb(tie.adjusted() - 24)
        pairs += [(factor, tie + k * hair) for k in (-1, 0, 1)]
    pairs += [(1, 0), (3, Decimal("-0.5")), (1, 10**31 + 5 * 10**21 + 1)]
    assert count_ties(Decimal(a) * b for a, b in pairs) > 1000
    check(probe, "multiply", pairs, TEN.multiply)


def test_weight_is_rounded_twice(probe, rng):
    # Halfway between two weights, where rounding to 10 digits first decides.
    halves = [TEN.divide(2 * w + 1, 2 * WEIGHT_SCALE) for w in range(0, 65536, 13)]
    shares = [TEN.next_toward(share, to) for share in halves for to in (0, share, 1)]
    shares += [number(rng, exponents=(-9, -1)) for _ in range(5000)] + [0, 1]

    def twice(share, _):
        return round(TEN.multiply(share, WEIGHT_SCALE))

    assert any(twice(s, 0) != round(s * WEIGHT_SCALE) for s in shares)
    check(probe, "weight", [(share, 0) for share in shares], twice)


def test_comparison_with_an_unrounded_operand(probe, rng):
    masses = [number(rng, exponents=(-3, 0)) for _ in range(500)]
    offsets = [0, *(Decimal(sign).scaleb(-e) for sign in (1, -1) for e in (9, 14, 26))]
    pairs = [(mass, mass + offset) for mass in masses for offset in offsets]
    pairs += [(0, 0), (1, -2), (1, 0), (0, Decimal("1e-999"))]
    check(probe, "reaches", pairs, lambda a, b: a >= b)


def test_exp(probe, rng):
    assert len(HARD_EXP) > 20
    arguments = [-number(rng, exponents=(-13, 5)) for _ in range(10_000)]
    # Either side of each power of ten, where the result changes decade.
    powers = [TEN.plus(-k * Decimal(10).ln()) for k in range(1, 200)]
    arguments += [TEN.next_toward(x, to) for x in powers for to in (0, x, -999)]
    arguments += map(
        Decimal, [*HARD_EXP, "0", "-2302300", "-2302900", "-1e7", "-1e999"]
    )
    check(probe, "exp", [(x, 0) for x in arguments], lambda x, _: TEN.exp(x))


def test_exp_declines_gradual_underflow(probe):
    assert probe("exp", [("-2302590", 0)]) == [-1]


@pytest.mark.parametrize(("estimate", "bound"), [("quick", -26), ("precise", -58)])
def test_exp_estimates_keep_their_stated_bounds(probe, rng, estimate, bound):
    arguments = [-number(rng, exponents=(-11, 5)) for _ in range(3000)]
    results = probe(estimate, [(x, 0) for x in arguments])
    for x, result in zip(arguments, results, strict=True):
        exact = x.exp()
        error = abs(result / 2**64 - exact.scaleb(9 - exact.adjusted()))
        assert error < Decimal(2) ** bound, x


def test_hard_arguments_are_hard_but_within_reach(rng):
    for text in HARD_EXP:
        exact = Decimal(text).exp()
        distance = abs(exact.scaleb(9 - exact.adjusted()) % 1 - Decimal("0.5"))
        assert 2**-37 < distance < 2**-32.9, text


def test_fuzzed_parser_accepts_exactly_the_contracts_decimals(probe, rng):
    pieces = [*"0001234599--+..eE _x\0/:", "inf", "٣", "é", "0" * 15, "9" * 16]
    texts = ["", "9" * 32, "9" * 33, "-0", "0e-999", "1e0000"]
    for _ in range(40_000):
        valid = number(
            rng, rng.choice([3, 17, 30]), rng.choice([(-9, 30), (-999, 999)])
        )
        text = list(str(valid * rng.choice([1, -1])))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text[at : at + rng.randrange(4)] = rng.choices(pieces, k=rng.randrange(3))
        texts.append("".join(text))
    assert 0.2 < sum(map(is_decimal, texts)) / len(texts) < 0.8

    for text, parsed in zip(
        texts, probe("parse", [(t, 0) for t in texts]), strict=True
    ):
        assert parsed == Decimal(text) if is_decimal(text) else parsed.is_nan(), text
