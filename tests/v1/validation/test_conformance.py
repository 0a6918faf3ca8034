# SPDX-License-Identifier: Apache-2.0
"""One suite for every implementation: a vector file goes in, a tally comes out."""

import decimal
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.documents import labelled, streamed
from tests.v1.validation import fuzzing, vector_runner
from tests.v1.validation.go_command import run_detsample, run_go_tool
from tools.conformance import generate_vectors, route_vectors
from tools.conformance.bodies import WITH_CALLS
from tools.conformance.generate_vectors import VECTOR_FILE
from vllm.v1.sample import exact_draw

ROOT = Path(__file__).parents[3]
# Other people's vectors, which are not ours to distribute.
OUTSIDE = Path(os.environ.get("CONFORMANCE_VECTORS", ROOT.parent / "shared/vectors"))


@pytest.fixture(
    params=[VECTOR_FILE, OUTSIDE / "gonka-1.0.0.json", OUTSIDE / "hard-cases.json"],
    ids=lambda path: path.stem,
)
def vector_file(request):
    if not request.param.exists():
        pytest.skip(f"{request.param.name} is not in $CONFORMANCE_VECTORS")
    return request.param


def go_conformance(path):
    done = run_detsample("conformance", path)
    return done.returncode, (done.stdout + done.stderr).decode()


@pytest.fixture(params=["decimal", "native", "go"])
def conformance(request, monkeypatch):
    if request.param == "go":
        return go_conformance
    if request.param == "decimal":
        monkeypatch.setattr(exact_draw, "NATIVE", False)
    elif not exact_draw.NATIVE:
        pytest.skip("the native core is not built")
    return vector_runner.conformance


@pytest.fixture
def saved(tmp_path):
    def save(vectors):
        path = tmp_path / "vectors.json"
        path.write_text(json.dumps(vectors))
        return path

    return save


def check_passes(status, output, at_least=28):
    assert status == 0, output[:5000]
    assert int(output.split()[0]) >= at_least


def test_the_vectors_have_not_drifted():
    current = generate_vectors.render(generate_vectors.build_vectors())
    drifted = set(current.splitlines()) ^ set(VECTOR_FILE.read_text().splitlines())
    assert not drifted, (
        "If this is meant, run `python -m tools.conformance.generate_vectors`."
    )


def test_vectors_pass(conformance, vector_file):
    check_passes(*conformance(vector_file))


def test_both_runners_run_every_vector(vector_file):
    assert go_conformance(vector_file) == vector_runner.conformance(vector_file)


def test_a_wrong_vector_fails_in_every_section(conformance, saved):
    vectors = json.loads(VECTOR_FILE.read_text())
    vectors["decimal"]["prec"] += 1
    vectors["weight_scale"] += 1
    vectors["rng_reference"]["first_u64"][-1] += 1
    vectors["float_to_string"][0]["repr"] += "0"
    vectors["uint64_below"]["cases"][1]["draws"][-1] += 1
    vectors["seed_derivation"]["accept"][0]["user_seed"] += 1
    vectors["categorical_cases"][0]["expected_index"] += 1
    vectors["choice_seeds"][1]["index"] += 1
    vectors["stock_seeds"][0]["expected_seed"] += 1
    vectors["cases"][0]["expected_weights"]["1"] += 1
    vectors["sequence_cases"][0]["expected"]["n_honest"] += 1
    vectors["distance_cases"][0]["expected_mae"] = 0.2
    vectors["digest_cases"][0]["expected_digest"] = None
    vectors["document_cases"][0]["expected"]["replay"]["n_honest"] += 1
    status, output = conformance(saved(vectors))
    failed = [line.split()[1] for line in output.splitlines() if line[:4] == "FAIL"]
    assert status == 1
    assert sorted(failed) == sorted(vectors.keys() - {"contract_version"})


def find_python(version):
    if sys.version.startswith(f"{version}."):
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    installed = pyenv.glob(f"versions/{version}.*/bin/python")
    for python in filter(None, (*installed, shutil.which(f"python{version}"))):
        # A pyenv shim is on PATH even where its version is not selected.
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    pytest.skip(f"Python {version} is neither on PATH nor under pyenv")


@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_vectors_pass_on_the_standard_library_alone(version, vector_file):
    command = "-E", "-S", "-B", "-m", vector_runner.__name__, "--contract-only"
    done = subprocess.run(
        [find_python(version), *command, vector_file],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    check_passes(done.returncode, done.stdout + done.stderr)


def test_threads_and_decimal_contexts_have_no_effect(vector_file, monkeypatch):
    monkeypatch.setattr(exact_draw, "NATIVE", False)
    monkeypatch.setattr(decimal.DefaultContext, "prec", 2)
    monkeypatch.setattr(decimal.DefaultContext, "rounding", decimal.ROUND_UP)
    every_signal = list(decimal.DefaultContext.traps)
    contexts = [
        None,  # A new thread starts with a copy of DefaultContext.
        decimal.Context(prec=1, Emin=-1, Emax=1, clamp=1, traps=every_signal),
        decimal.Context(prec=50, rounding=decimal.ROUND_FLOOR, traps=[]),
    ]

    def run_under(context):
        with decimal.localcontext(context) as ambient:
            before = repr(ambient)
            check_passes(*vector_runner.conformance(vector_file, contract_only=True))
            assert repr(decimal.getcontext()) == before

    with ThreadPoolExecutor(len(contexts)) as threads:
        list(threads.map(run_under, contexts))


@pytest.mark.parametrize("count", [1500, pytest.param(40_000, marks=pytest.mark.slow)])
def test_go_agrees_on_extreme_positions(count, saved):
    cases = [generate_vectors.weight_case(*c) for c in fuzzing.positions(count)]
    check_passes(*go_conformance(saved({"cases": cases})), at_least=count)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 11))]
)
def test_go_agrees_on_damaged_documents(seed, saved):
    cases = [generate_vectors.document_case(*c) for c in fuzzing.documents(seed, 4000)]
    check_passes(*go_conformance(saved({"document_cases": cases})), at_least=4000)

    # Else the fuzzer has stopped getting past the first checks.
    outcomes = {case["expected"] and case["expected"]["reason"] for case in cases}
    assert len(outcomes) >= 15
    assert "validator_error" not in outcomes


@pytest.mark.parametrize(
    "name", ["TWO", "TWO_STREAMED", "COMPLETION", "RESPONSE", "EVENTS"]
)
def test_go_agrees_on_damage_to_other_routes(name, saved):
    bodies = fuzzing.damaged_json(getattr(route_vectors, name), seed=name, count=400)
    cases = [generate_vectors.document_case(n, text.encode()) for n, text in bodies]
    check_passes(*go_conformance(saved({"document_cases": cases})), at_least=400)


def test_go_agrees_on_damaged_events(saved):
    body = labelled(streamed(WITH_CALLS))
    cases = [
        generate_vectors.document_case(name, body | {"response": stored})
        for name, text in fuzzing.event_streams(body["response"], seed=1, count=1000)
        for stored in (text, {"events": list(filter(None, text.split("\n")))})
    ]
    check_passes(*go_conformance(saved({"document_cases": cases})), at_least=2000)


@pytest.mark.slow
def test_go_has_no_fused_multiply_add_on_arm64():
    assembly = run_go_tool("build", "-gcflags=-S", "./...", GOARCH="arm64").stderr
    assert "FDIVD" in assembly  # MAEDistance is there.
    assert not any(op in assembly for op in ("FMADD", "FMSUB", "FNMADD", "FNMSUB"))
