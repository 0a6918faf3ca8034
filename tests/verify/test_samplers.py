# SPDX-License-Identifier: Apache-2.0
"""Each of stock vLLM's seeded draws, against its source or its real answers."""

import inspect
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.real_answers import ALL, FIXTURES, read_answers
from tests.support.servers import GPU_RUNNER
from tools.fork.release import Release
from tools.gpu_check import older_draw
from vllm_verify.samplers import SAMPLERS, noises
from vllm_verify.samplers.philox import philox
from vllm_verify.scores.lists import LARGEST_VOCABULARY

SEEDS = 0, 7, -2, 2**53 - 1, 2**63 - 1, -(2**63)
WIDTH, COUNT, PROMPT = 1500, 8, 30
IDS = np.tile(np.arange(WIDTH), (COUNT, 1))
PHILOX_RELEASES = {
    "0.25.1": "ddbdec3f1c0f21afa70b7eb6ddf3faa29d26b1302ee4b5d5e00ec3af41b0c2e4",
    "0.28.0": "ac96dd0ec5be9c13f2aa4bfb50498c4727110406f6e4980b58a4097e4d18634a",
    "0.30.0": "5f8f4e890c042ffa1c3e103f81c35e2d96f60a0a175ac43a4adbae7006bef62b",
}


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ("0 0 0 0", 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, 2**64 - 1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            0x299F31D0_A4093822,
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_random123s_known_answers(counter, key, expected):
    words = philox([int(word, 16) for word in counter.split()], key)
    assert [f"{word:08x}" for word in words[:, 0]] == expected.split()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_seeds_wrap_and_padding_is_finite(sampler):
    ids = np.array([[5, -1], [9, 0]])
    wrapped, signed = (noises(sampler, s, 3, ids, 10) for s in (2**63 + 1, 1 - 2**63))
    assert np.array_equal(wrapped, signed) and np.isfinite(wrapped).all()
    assert wrapped[0].dtype == np.float32 and wrapped[0].shape == ids.shape


def test_only_the_older_runner_needs_no_prompt_length():
    assert [len(noises(name, 1, None, IDS, WIDTH)) for name in SAMPLERS] == [0, 1, 0]


def positions_off(answer, seed):
    ids = np.full((len(answer["positions"]), 4), -1)
    logprobs = np.full(ids.shape, -np.inf)
    for row, (_, listed) in enumerate(answer["positions"]):
        ids[row, : len(listed)] = list(map(int, listed))
        logprobs[row, : len(listed)] = list(listed.values())
    # These cards have a thread for every id, which is the first way.
    noise = noises("v1-cuda", seed, None, ids, LARGEST_VOCABULARY)[0]
    winners = ids[range(len(ids)), (logprobs + noise).argmax(1)]
    return (winners != [int(token) for token, _ in answer["positions"]]).sum()


@pytest.mark.parametrize("path", [FIXTURES, ALL], ids=["fixtures", "all"])
def test_real_answers_replay(path):
    if not path.exists():
        pytest.skip(f"needs {path}")
    answers = read_answers(path)
    assert {positions_off(answer, answer["seed"]) for answer in answers} == {0}
    assert all(positions_off(answer, answer["seed"] + 1) for answer in answers)


def emulated_card(most_threads):
    """The loop of torch's distribution_elementwise_grid_stride_kernel."""

    def exponentials(seed, steps, size):
        threads, offset = min(most_threads, -(-size // 256) * 256), 0
        rows = []
        for _ in range(steps):
            row = []
            while len(row) * threads < size:
                counter = offset // 4, 0, np.arange(threads), 0
                row.extend(philox(counter, seed % 2**64))
                offset += 4
            rows.append(-np.log((np.concatenate(row)[:size] + 0.5) / 2**32))
        return np.array(rows)

    return exponentials


def test_gpu_check_accepts_a_small_card_and_no_other_generator(monkeypatch):
    monkeypatch.setattr(older_draw, "SEEDS", (-2, 2**63 + 1))
    assert older_draw.agrees(40_960, emulated_card(40_960))

    def on_the_cpu(seed, steps, size):
        rows = torch.empty(steps, size)
        return rows.exponential_(generator=torch.manual_seed(seed)).numpy()

    assert not older_draw.agrees(40_960, on_the_cpu)


@pytest.mark.slow
@pytest.mark.parametrize("version", PHILOX_RELEASES)
def test_v2_philox_is_that_releases_kernel(version, tmp_path):
    """In a process of its own, since Triton reads its variable on import."""
    release = Release(version, {f"vllm-{version}.tar.gz": PHILOX_RELEASES[version]})
    (file,) = release.source_files(("vllm/v1/worker/gpu/sample/gumbel.py",))
    (tmp_path / "old_gumbel.py").write_bytes(file.content)
    command = sys.executable, "-m", "tests.verify.test_samplers"
    env = os.environ | GPU_RUNNER | {"PYTHONPATH": str(tmp_path)}
    subprocess.run(command, env=env, check=True)


def interpreted_log1p(x):
    from triton.runtime.interpreter import interpreter_builder

    return type(x)(interpreter_builder.unary_op(x.handle, np.log1p), x.type)


def check_old_kernel():
    """It gives only a winner. So logits cancel our noise, but for one small lead."""
    import old_gumbel

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        # The interpreter has no libdevice, so numpy gives that one function.
        old_gumbel.tldevice = SimpleNamespace(log1p=interpreted_log1p)
    names = inspect.signature(old_gumbel.gumbel_sample).parameters
    flags = {
        name: False for name in ("apply_temperature", "is_drafting") if name in names
    }
    for seed in SEEDS:
        noise = torch.from_numpy(noises("v2-philox", seed, PROMPT, IDS, WIDTH)[0])
        # Low noise is too coarse in float32, and never a winner.
        logits = torch.where(noise < -2, -torch.inf, -noise)
        leaders = torch.multinomial(logits.isfinite().float(), 1)[:, 0]
        logits[range(COUNT), leaders] += 0.01
        rows, positions = torch.zeros(COUNT).long(), torch.arange(COUNT) + PROMPT - 1
        inputs = logits, rows, torch.ones(1), torch.tensor([seed]), positions
        winners = old_gumbel.gumbel_sample(*(x.to(device) for x in inputs), **flags)
        assert winners.tolist() == leaders.tolist()


if __name__ == "__main__":
    torch.manual_seed(0)
    check_old_kernel()
