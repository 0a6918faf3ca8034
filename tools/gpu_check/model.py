# SPDX-License-Identifier: Apache-2.0
"""A Llama with random weights: as fast as a real one, with nothing large to fetch."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import LlamaConfig

from tests.support.tiny_llama import save_tiny_tokenizer
from tools.gpu_check.host import GIB, VOCABULARY, Host

# vLLM's dummy weights are uniform in ±0.001.
_WEIGHT_VARIANCE = 0.001**2 / 3
# The logits' standard deviation, for about the entropy of a real model.
_LOGIT_SPREAD = 6


@dataclass(frozen=True)
class Size:
    name: str
    layers: int
    heads: int
    batch: int = 256
    length: int = 192
    rounds: int = 2
    vocabulary: int = VOCABULARY


# The shape of Llama 3 8B, with Qwen's vocabulary size.
LARGE = Size("8B", 32, 32)
SMALL = Size("1.5B", 16, 16)
TINY = Size("one-layer", 1, 2, batch=3, length=5, rounds=1)


def size_for(host: Host) -> Size:
    """The largest whose batch fits beside its weights."""
    if host.is_rehearsal:
        return TINY
    return LARGE if min(card.memory for card in host.cards) > 38 * GIB else SMALL


def server_args(host: Host) -> tuple[str, ...]:
    args = "--load-format", "dummy", "--no-enable-prefix-caching"
    return args if host.cards else (*args, "--enforce-eager")


@contextmanager
def written(size: Size) -> Iterator[str]:
    """Its folder. Dummy weights are seeded, and these layers change little. So a model
    with fewer layers, and the same heads, is a good draft model."""
    with TemporaryDirectory() as folder:
        save_tiny_tokenizer(Path(folder))
        path = Path(folder, "tokenizer.json")
        tokenizer = json.loads(path.read_bytes())
        words = tokenizer["model"]["vocab"]
        words.update({f"Ġword{id_}": id_ for id_ in range(len(words), size.vocabulary)})
        path.write_text(json.dumps(tokenizer))

        width = 128 * size.heads
        config = {
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": len(words),
            "hidden_size": width,
            "intermediate_size": width * 7 // 2,
            "num_hidden_layers": size.layers,
            "num_attention_heads": size.heads,
            "num_key_value_heads": max(1, size.heads // 4),
            # The default would drown activations as small as these.
            "rms_norm_eps": 1e-12,
            "logit_scale": _LOGIT_SPREAD / (math.sqrt(width) * _WEIGHT_VARIANCE),
        }
        LlamaConfig.from_dict(config).save_pretrained(folder)
        yield folder
