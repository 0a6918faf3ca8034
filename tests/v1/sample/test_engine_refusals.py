# SPDX-License-Identifier: Apache-2.0
"""Whatever would bypass the draw is refused by name."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.answers import EOS, ask
from tests.support.extremes import check_extremes, extreme_fields
from tests.support.front_ends import MODEL_NAME
from tests.support.servers import CHAT, SMALL_MODEL, serve
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.deterministic.executing import self_test
from vllm.v1.deterministic.executing.admission import check_config


@pytest.fixture
def flag(monkeypatch):
    monkeypatch.setenv("VLLM_DETERMINISTIC_SAMPLING", "1")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"watermark_config": {"algorithm": "gumbel", "key": 1}}, "watermarking"),
        ({"logits_processors": ["some.module:Class"]}, "custom logits processors"),
        ({"return_sampling_mask": True}, "--return-sampling-mask"),
        ({"enable_batch_sharded_sampling": True}, "batch-sharded sampling"),
    ],
)
def test_start_up_options(flag, options, cause):
    with pytest.raises(ValueError, match=f"SAMPLING=1 cannot be used with {cause}"):
        EngineArgs(model=SMALL_MODEL, **options).create_engine_config()


def test_logits_processors_that_load_themselves(flag, monkeypatch, tmp_path):
    (info := tmp_path / "steer-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: steer\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.logits_processors]\nsteer = a:B\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"installed logits processors \['steer'\]"):
        EngineArgs(model=SMALL_MODEL).create_engine_config()


def test_adaptive_verification(flag):
    config = EngineArgs(model=SMALL_MODEL).create_engine_config()
    config.speculative_config = SimpleNamespace(enable_adaptive_verification=True)
    with pytest.raises(ValueError, match="cannot be used with adaptive verification"):
        check_config(config)


def test_the_rust_frontend(flag, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(ValueError, match="cannot be used with the Rust frontend"):
        EngineArgs(model=SMALL_MODEL).create_engine_config()


def test_diffusion_models(flag, monkeypatch):
    config = EngineArgs(model=SMALL_MODEL).create_engine_config()
    # No diffusion model is small enough to download.
    monkeypatch.setattr(ModelConfig, "is_diffusion", property(lambda _: True))
    with pytest.raises(ValueError, match="cannot be used with diffusion models"):
        config.__post_init__()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 1025}, "`n` above 1024"),
        ({"use_beam_search": True}, "beam search"),
        ({"logprobs_mode": "cooked"}, "logprobs_mode"),
        ({"inference_id": ""}, "1 to 256"),
        ({"inference_id": "é"}, "ASCII"),
        ({"repetition_penalty": 1e39}, "`repetition_penalty` must be between"),
        ({"allowed_token_ids": [EOS], "min_tokens": 3}, "ruled out by `min_tokens`"),
        ({"allowed_token_ids": [260], "bad_words": ["the"]}, "out by `bad_words`"),
    ],
)
def test_chat_fields(tiny_server, fields, cause, stream):
    reply = tiny_server.post(CHAT, ask(**fields, stream=stream))
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/messages", {**ask(), "model": MODEL_NAME}),
        ("/v1/chat/completions/batch", {"messages": [ask()["messages"]]}),
        ("/invocations", ask()),
    ],
)
def test_other_routes(tiny_server, route, body):
    reply = tiny_server.post(route, {**body, "inference_id": "a"})
    assert reply.status_code == 400
    assert f"only on {CHAT}" in reply.text


@pytest.mark.slow
def test_numbers_at_their_extremes(tiny_server):
    check_extremes(tiny_server, extreme_fields())


def test_raw_sampling_params(parser_server):
    body = {"token_ids": [1, 2], "sampling_params": {"max_tokens": 1}}
    assert parser_server.post("/inference/v1/generate", body).status_code == 200
    body["sampling_params"]["inference_id"] = "a"
    reply = parser_server.post("/inference/v1/generate", body)
    assert reply.status_code == 400
    assert f"only on {CHAT}" in reply.text


def test_the_self_test_sees_a_wrong_draw(monkeypatch):
    draw, device = self_test.deterministic_sample, torch.device("cpu")
    self_test.run_self_test(1000, device, torch.bfloat16)
    monkeypatch.setattr(
        self_test,
        "deterministic_sample",
        lambda logits, rows, params, positions: draw(
            logits, rows, params, positions + 1
        ),
    )
    with pytest.raises(RuntimeError, match="self-test failed: the cpu draw"):
        self_test.run_self_test(1000, device, torch.bfloat16)


@pytest.mark.slow
def test_the_self_test_stops_a_server(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import decimal\ndecimal.ROUND_HALF_EVEN = decimal.ROUND_UP\n"
    )
    with (
        pytest.raises(RuntimeError, match="contract's self-test failed"),
        serve(env={"PYTHONPATH": str(tmp_path)}),
    ):
        pass
