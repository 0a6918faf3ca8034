# SPDX-License-Identifier: Apache-2.0
"""How coarsely a server computes, which sets how noisy its honest answers are."""

import json
import re
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Quantisation configs have no common schema, but all name their widths.
_WIDTHS = re.compile(
    r'(?:fp|int|nf|(?<![a-z])[wkv]|bits?": )(\d+)|(\d+)bit(?!s?": false)'
)
# Lists of layers, whose names could pass for widths.
_NAME_LISTS = re.compile(r"\[[^\[\]{}]*\]")
_QUANTISED_BITS = 8


class Precision(NamedTuple):
    description: str
    """For people, as in "bfloat16,weights:fp8,kv:fp8_e4m3"."""
    bits: int
    """The narrowest of the weights, the activations and the caches."""


def precision_of(config: "VllmConfig") -> Precision:
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    dtype: Any = model.dtype  # By now a torch.dtype.
    parts, widths = [str(dtype).removeprefix("torch.")], [8 * dtype.itemsize]
    if model.quantization:
        parts.append(f"weights:{model.quantization}")
        described = model.model_arch_config.quantization_config
        widths.append(quantised_bits(model.quantization, described))
    if cache_dtype != "auto":
        parts.append(f"kv:{cache_dtype}")
        widths.append(16 if "float16" in cache_dtype else quantised_bits(cache_dtype))
    if (state := config.cache_config.mamba_ssm_cache_dtype) in ("int8", "fp8"):
        parts.append(f"ssm:{state}")
        widths.append(quantised_bits(state))
    return Precision(",".join(parts), min(widths))


def quantised_bits(method: str, described: object = None) -> int:
    """The narrowest width that a method's name or config mentions, and at most 8."""
    text = _NAME_LISTS.sub("", f"{method} {json.dumps(described, default=str)}".lower())
    widths = (int(first or second) for first, second in _WIDTHS.findall(text))
    return min([_QUANTISED_BITS, *(width for width in widths if width > 1)])
