# SPDX-License-Identifier: Apache-2.0
"""llama.cpp, as an honest executor that is not vLLM."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from tests.support.servers import SMALL_MODEL, Server, running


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
    """For SmolLM2 and Granite's mixtures of experts."""
    import gguf

    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    config = AutoConfig.from_pretrained(name)
    is_granite = config.model_type == "granitemoe"
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if is_granite:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)

    ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact" if is_granite else "smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([kinds[token in special] for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    def add(name: str, weight: torch.Tensor) -> None:
        if weight.ndim == 1 or "gate_inp" in name:  # It wants these in float32.
            writer.add_tensor(name, weight.float().numpy())
        else:
            bits = weight.bfloat16().contiguous().view(torch.int16).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    head_size = config.hidden_size // config.num_attention_heads
    for key, weight in load_file(hf_hub_download(name, "model.safetensors")).items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows, and Transformers a head's halves.
            halves = weight.view(-1, 2, head_size // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape_as(weight)
        if key.endswith("input_linear.weight"):
            for part, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                add(f"blk.{key.split('.')[2]}.ffn_{part}_exps.weight", half)
        else:
            add(names[key.removesuffix(".weight")] + ".weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
