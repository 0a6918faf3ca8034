# SPDX-License-Identifier: Apache-2.0
"""A server's profile: all that fixes its tokens and text, apart from numeric noise."""

import hashlib
import json
from importlib.metadata import version
from typing import Any

from packaging.version import Version
from pydantic import BaseModel

from vllm.engine.protocol import EngineClient
from vllm.tokenizers import TokenizerLike
from vllm.v1.deterministic.executing.header import hash_token_ids
from vllm.v1.deterministic.executing.precision import precision_of

# What says how a model is stored, and not what it computes.
_STORAGE_KEYS = {
    *("dtype", "torch_dtype", "quantization_config", "compression_config"),
    *("transformers_version", "transformers.js_config", "name_or_path"),
}
_MEDIA_SETTINGS = (
    *("media_io_kwargs", "mm_processor_kwargs", "interleave_mm_strings"),
    *("video_pruning_rate", "video_pruning_method"),
)
# No built-in policy takes anything coarser for noise.
_NOISE_BITS = 8


class Profile(BaseModel):
    object: str = "validation.profile"
    sha256: str
    """Of `fields`, as JSON with sorted keys and no spaces."""
    fields: dict[str, Any]

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Profile":
        return cls(sha256=hash_json(fields), fields=fields)

    @property
    def reads_clock(self) -> bool:
        return self.fields["template"]["reads_clock"]

    @property
    def not_pinned(self) -> str:
        return f"This server's profile is {self.sha256}, and not the pinned one."


def engine_fields(engine: EngineClient) -> dict[str, Any]:
    """The part of a profile that is the same for every route."""
    config, model = engine.vllm_config, engine.model_config
    grammars, reasoning = config.structured_outputs_config, config.reasoning_config
    generation = model.try_get_generation_config()
    media = model.multimodal_config
    return {
        "vllm": Version(version("vllm")).base_version,
        "model": {
            "config": _computing_keys(json.loads(model.hf_config.to_json_string())),
            "max_model_len": model.max_model_len,
            "masked_token_ids": hash_token_ids(sorted(model.masked_token_ids or ())),
            "least_bits": min(precision_of(config).bits, _NOISE_BITS),
        },
        "media": media and {name: getattr(media, name) for name in _MEDIA_SETTINGS},
        "tokenizer": hash_json(_tokenizer_fields(engine.renderer.get_tokenizer())),
        "defaults": {
            **model.get_diff_sampling_param(),
            "eos_token_id": generation.get("eos_token_id"),
        },
        "grammar": {
            "backend": grammars.backend,
            "disable_any_whitespace": grammars.disable_any_whitespace,
            "disable_additional_properties": grammars.disable_additional_properties,
            "enable_in_reasoning": grammars.enable_in_reasoning,
            "xgrammar": version("xgrammar"),
            "llguidance": version("llguidance"),
        },
        "reasoning": {
            "parser": grammars.reasoning_parser or None,
            "start_token_ids": reasoning and reasoning.reasoning_start_token_ids,
            "end_token_ids": reasoning and reasoning.reasoning_end_token_ids,
        },
    }


def hash_json(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _computing_keys(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: _computing_keys(value)
        for key, value in config.items()
        if key not in _STORAGE_KEYS and not key.startswith("_")
    }


def _tokenizer_fields(tokenizer: TokenizerLike) -> dict[str, Any]:
    fields = {
        "vocabulary": tokenizer.get_vocab(),
        "special_ids": sorted(tokenizer.all_special_ids),
        "eos_token_id": tokenizer.eos_token_id,
    }
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # These two are left over from whichever call came last.
        fields |= json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    return fields
