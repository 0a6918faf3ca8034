# SPDX-License-Identifier: Apache-2.0
"""`vllm validate explain` shows numbers that anyone can recompute."""

import hashlib

import pytest
from tokenizers import Tokenizer, decoders, models

from tests.support.answers import artifact_of
from tests.support.saved_answers import made_up_record
from tests.v1.validation.cli_runner import sample, save, tampered, validate
from vllm.v1.sample.deterministic_utils import derive_chain_bound_seed


def explain(tmp_path, records, *options):
    return validate("explain", save(tmp_path, *records), *options)


def draw_of(tmp_path, record, *options):
    return explain(tmp_path, [record], "--json", *options).objects[0]["draw"]


def generator_output(seed, n):
    return int.from_bytes(hashlib.sha256(seed.encode() + n.to_bytes(8)).digest()[:8])


def test_fraud_position_is_the_default(tmp_path):
    record = tampered(position=5)
    draw = draw_of(tmp_path, record)
    drawn = artifact_of(made_up_record("bad")["response"])["positions"][5]["token"]
    assert (draw["position"], draw["expected_token"]) == (5, drawn)
    assert draw["seed"] == f"{derive_chain_bound_seed(7, 'bad')}|5"
    assert draw["random_number"] == generator_output(draw["seed"], 0) % 65536

    run = explain(tmp_path, [record])
    assert run.status == 1
    assert (
        f"Mismatch: {draw['random_number']} lies in the interval of {drawn}, "
        f"but {draw['reported_token']} was reported."
    ) in run.out
    marked = {x.split()[-1]: x.split()[0] for x in run.out.split("\n") if "<-" in x}
    assert marked == {"expected": drawn, "reported": draw["reported_token"]}


@pytest.mark.parametrize("name", ["1.0.0", "1.1.0", "stream"])
def test_intervals_tile_the_range_and_hold_the_random_number(tmp_path, name):
    record = sample(name)
    for index, position in enumerate(artifact_of(record["response"])["positions"]):
        draw = draw_of(tmp_path, record, "--position", index)
        assert {e["token"]: e["logprob"] for e in draw["entries"]} == position[
            "logprobs"
        ]
        owners = []
        for entry in filter(lambda entry: entry["weight"], draw["entries"]):
            assert entry["interval"] == [len(owners), len(owners) + entry["weight"] - 1]
            owners += [entry["token"]] * entry["weight"]
        assert len(owners) == 65536
        listed = position["token"] in position["logprobs"]
        assert owners[draw["random_number"]] == (
            position["token"] if listed else "tail"
        )


def one_position(token, logprobs, version="1.0.0", **sampling):
    record = made_up_record("one", length=1)
    artifact = artifact_of(record["response"])
    artifact["contract_version"] = version
    artifact["positions"] = [{"token": token, "logprobs": logprobs}]
    artifact["sampling"] |= {name: str(value) for name, value in sampling.items()}
    artifact["sampling"]["top_k"] = sampling.get("top_k", 5)
    record["request"] |= sampling
    return record


def test_tail(tmp_path):
    logprobs = {"1": "-30", "tail": "0"}
    record = one_position("2", logprobs, "1.1.0")
    draw = draw_of(tmp_path, record)
    assert draw["tail_number"] == (generator_output(draw["seed"], 1) >> 11) / 2**53
    assert "Only Stage 2 can check that choice" in explain(tmp_path, [record]).out
    listed = explain(tmp_path, [one_position("1", logprobs, "1.1.0")])
    assert "needs an unlisted token, but 1 was reported" in listed.out


@pytest.mark.parametrize(
    ("record", "status", "words"),
    [
        (one_position("2", {"1": "-0.1", "2": "-3"}, top_p=0.5), 1, "filtered"),
        (one_position("1", {"1": "\x1b[2J"}), 3, "not a well-formed decimal"),
        (
            one_position("2", {"1": "0"}, top_k=0),
            3,
            "cannot be replayed: contract 1.0.0",
        ),
        (sample("greedy"), 3, "The highest listed logprob is that of"),
        ({**sample("1.0.0"), "response": None}, 3, "no position that can be shown"),
    ],
    ids=["filtered", "malformed", "unbounded", "greedy", "no-answer"],
)
def test_other_kinds_of_position(tmp_path, record, status, words):
    run = explain(tmp_path, [record])
    assert run.status == status
    assert words in run.out
    assert run.out.replace("\n", "").isprintable()


@pytest.mark.parametrize("record", [sample("1.0.0"), sample("greedy"), tampered()])
def test_says_first_that_the_model_was_not_checked(tmp_path, record):
    assert explain(tmp_path, [record]).out.startswith("The model was not checked")
    assert explain(tmp_path, [record], "--json").objects[0]["model_checked"] is False


def test_first_position_that_cannot_be_replayed_is_the_default(tmp_path):
    record = made_up_record("gap")
    artifact_of(record["response"])["positions"][4]["logprobs"] = {}
    assert draw_of(tmp_path, record)["position"] == 4


def test_choosing_a_record(tmp_path):
    records = [made_up_record("a"), tampered("b"), {}]
    assert explain(tmp_path, records, "--line", 1).status == 0
    assert explain(tmp_path, records, "--inference-id", "b").status == 1
    for options, cause in [
        ([], "choose with --line"),
        (["--line", 3], ":3: The record has no `request`"),
        (["--line", 9], "starts on line 9"),
        (["--inference-id", "c"], "has the id c"),
        (["--line", 1, "--position", 8], "positions are 0 to 7"),
    ]:
        run = explain(tmp_path, records, *options)
        assert (run.status, run.out) == (2, "")
        assert cause in run.err


def test_token_text(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"▁fox": 1, "\x1b": 2}, unk_token="\x1b"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    record = one_position("1", {"1": "0", "2": "-30", "3": "-30", "9999999999": "-30"})
    entries = draw_of(tmp_path, record, "--tokenizer", tmp_path)["entries"]
    assert [entry["text"] for entry in entries] == [" fox", "\x1b", None, None]
    out = explain(tmp_path, [record], "--tokenizer", tmp_path).out
    assert "1 ' fox'" in out
    assert "\x1b" not in out
