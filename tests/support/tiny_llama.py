# SPDX-License-Identifier: Apache-2.0
"""A random Llama with few tokens, for Triton's interpreter: its time goes by the size
of the vocabulary, and hardly by the model's."""

import json
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.support.answers import EOS
from tests.support.servers import PLAIN_TEMPLATE, save_tokenizer

# Two of the kernels' blocks and part of a third. It is odd, so ranks must pad it.
_VOCAB_SIZE = 2101


def save_tiny_llama(folder: Path, habit: str = "", noise: float = 0) -> str:
    """It tends to follow a token as the text `habit` does. With `noise` in its
    weights, it agrees only in part with the model that has none."""
    save_tiny_tokenizer(folder)
    config = LlamaConfig(
        vocab_size=_VOCAB_SIZE,
        hidden_size=128,
        intermediate_size=128,
        num_attention_heads=2,
        num_hidden_layers=2,
        eos_token_id=EOS,
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            scale = 1 if "embed" in name else 0.15 if "lm_head" in name else 0.06
            own, other = torch.randn(2, *weight.shape, generator=generator)
            weight.copy_(scale * (own + noise * other))
    tokens = AutoTokenizer.from_pretrained(folder).encode(habit)
    for token, following in sorted(set(pairwise(tokens))):
        model.lm_head.weight[following] += 0.17 * model.model.embed_tokens.weight[token]
    model.save_pretrained(folder)
    return str(folder)


def save_tiny_tokenizer(folder: Path, count: int = _VOCAB_SIZE) -> None:
    """SmolLM2's first tokens, which are the commonest."""
    save_tokenizer(folder, PLAIN_TEMPLATE, {})
    path = folder / "tokenizer.json"
    content = json.loads(path.read_text())
    bpe = content["model"]
    bpe["vocab"] = {text: i for text, i in bpe["vocab"].items() if i < count}
    bpe["merges"] = [pair for pair in bpe["merges"] if "".join(pair) in bpe["vocab"]]
    path.write_text(json.dumps(content))
