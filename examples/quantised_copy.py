# SPDX-License-Identifier: Apache-2.0
"""Round a model's weights as llama.cpp does, and save them for stock vLLM to serve."""

import argparse
import shutil
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

KINDS = "Q8_0", "Q5_0", "Q4_0"


def save_quantised(model: str, kind: str, folder: Path) -> None:
    """The copy keeps the model's data type, so it is no smaller and no quicker."""
    source = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    for path in source.glob("*.safetensors"):
        weights = load_file(path)
        for name, weight in weights.items():
            # As in most quantised checkpoints, embeddings and norms are spared.
            if name.endswith(("_proj.weight", "_linear.weight")):
                weights[name] = _rounded(weight, gguf.GGMLQuantizationType[kind])
        save_file(weights, folder / path.name, {"format": "pt"})


def _rounded(weight: torch.Tensor, kind: gguf.GGMLQuantizationType) -> torch.Tensor:
    packed = gguf.quantize(weight.float().numpy(), kind)
    return torch.from_numpy(gguf.dequantize(packed, kind)).to(weight.dtype)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="Its name on Hugging Face.")
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("folder", type=Path)
    save_quantised(**vars(parser.parse_args()))
