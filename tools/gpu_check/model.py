# SPDX-License-Identifier: Apache-2.0
"""A Llama with random weights: as fast as a real one, with nothing large to fetch."""

import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig

from tests.support.servers import SMALL_MODEL, Server, serve
from tools.gpu_check.kernel import VOCABULARY

# vLLM's dummy weights are uniform in ±0.001.
_WEIGHT_VARIANCE = 0.001**2 / 3
# The logits' standard deviation, for about the entropy of a real model.
_LOGIT_SPREAD = 6


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    batch: int
    length: int
    rounds: int
    server_args: tuple[str, ...]

    @property
    def validations_at_once(self) -> int:
        return min(32, self.batch)


_AS_IN_PRODUCTION = ("--dtype", "bfloat16", "--no-enforce-eager")
FULL = Size(32, 32, 256, 192, 2, (*_AS_IN_PRODUCTION, "--kv-cache-memory-bytes", "9G"))
TINY = Size(1, 1, 4, 8, 1, ())


def write_model(folder: Path, size: Size) -> None:
    """At full size it has the shape of Llama 3 8B, with Qwen's vocabulary size."""
    AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    words = tokenizer["model"]["vocab"]
    words.update({f"Ġword{id_}": id_ for id_ in range(len(words), VOCABULARY)})
    path.write_text(json.dumps(tokenizer))

    width = 128 * size.heads
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCABULARY,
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


def serve_model(
    folder: Path, size: Size, more_args: Sequence[str], flag: bool
) -> AbstractContextManager[Server]:
    return serve(
        *("--load-format", "dummy", "--max-num-seqs", str(size.batch)),
        *("--no-enable-prefix-caching", "--disable-uvicorn-access-log"),
        *size.server_args,
        *more_args,
        model=str(folder),
        env={
            "VLLM_DETERMINISTIC_SAMPLING": str(int(flag)),
            "VLLM_VALIDATION_CONCURRENCY": str(size.validations_at_once),
            "TORCHDYNAMO_DISABLE": str(int(size is TINY)),
        },
    )
