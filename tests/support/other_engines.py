# SPDX-License-Identifier: Apache-2.0
"""Honest executors that are not vLLM, on SmolLM2-135M-Instruct's own weights."""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.servers import SMALL_MODEL, Server, running
from tests.support.traffic import Json

_SAMPLING = "temperature", "top_k", "top_p", "min_p"


def generate_with_transformers(
    requests: Sequence[Json], model_name: str = SMALL_MODEL, **defaults: Any
) -> list[Json]:
    """Text only. What a request leaves out is `defaults`' or `generate`'s own."""
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    alike: dict[tuple, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        sampling = [(name, request[name]) for name in _SAMPLING if name in request]
        alike[("max_new_tokens", request["max_tokens"]), *sampling].append(index)

    responses = {}
    torch.manual_seed(0)
    for options, indexes in alike.items():
        prompts: Any = tokenizer.apply_chat_template(
            [requests[index]["messages"] for index in indexes],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        values = defaults | dict(options)
        rows = model.generate(
            **prompts, **values, do_sample=values.get("temperature") != 0
        )
        answers = rows[:, prompts["input_ids"].shape[1] :].tolist()
        lengths = prompts["attention_mask"].sum(1).tolist()
        for index, tokens, length in zip(indexes, answers, lengths, strict=True):
            responses[index] = _as_completion(tokenizer, tokens, length)
    return [responses[index] for index in range(len(requests))]


def _as_completion(tokenizer: Any, tokens: list[int], prompt_length: int) -> Json:
    stops = tokenizer.eos_token_id in tokens
    count = tokens.index(tokenizer.eos_token_id) + 1 if stops else len(tokens)
    text = tokenizer.decode(tokens[:count], skip_special_tokens=True)
    choice = {
        "message": {"role": "assistant", "content": text},
        "finish_reason": "stop" if stops else "length",
    }
    usage = {"prompt_tokens": prompt_length, "completion_tokens": count}
    return {"choices": [choice], "usage": usage}


@contextmanager
def serve_transformers() -> Iterator[Server]:
    """Transformers' own server. Needs its `serving` extra."""
    command = (
        sys.executable,
        "-m",
        "transformers.cli.transformers",
        "serve",
        SMALL_MODEL,
    )
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    with running([*command, "--dtype", "bfloat16"], quiet, "/health") as server:
        yield server


@contextmanager
def serve_llama_cpp(kind: str = "F32") -> Iterator[Server]:
    """Needs `llama-server` on the path; conda-forge's llama.cpp has it."""
    with tempfile.TemporaryDirectory() as folder:
        save_gguf(SMALL_MODEL, whole := Path(folder, "whole.gguf"))
        path = Path(folder, "model.gguf")
        subprocess.run(
            ("llama-quantize", whole, path, kind), check=True, capture_output=True
        )
        sizes = "--parallel", "8", "--ctx-size", "4096", "--threads", "1"
        command = "llama-server", "--model", str(path), "--offline", "--jinja", *sizes
        with running(command, {}, "/health") as server:
            yield server


def save_gguf(name: str, path: Path) -> None:
    import gguf

    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([kinds[token in special] for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows, and Transformers a head's halves.
            halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape_as(weight)
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
