# SPDX-License-Identifier: Apache-2.0
"""The text of token ids, for display only. No verdict depends on it."""

from pathlib import Path

from vllm.v1.sample.deterministic_utils import is_token_id
from vllm_verify.cli.exits import CommandError

_FILE_NAME = "tokenizer.json"


class TokenTexts:
    def __init__(self, model: str) -> None:
        # Not vLLM's own loader, which takes many seconds to import.
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        path = Path(model)
        try:
            if path.is_dir():
                path /= _FILE_NAME
            elif not path.exists() and path.suffix != ".json":
                path = Path(hf_hub_download(model, _FILE_NAME))
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise CommandError(
                f"Cannot load a tokenizer from {model}: {error}"
            ) from None

    def text(self, token: str) -> str | None:
        if not is_token_id(token) or int(token) >= 2**32:
            return None
        # Some decoders drop the space before a first token, so take a second one.
        once, twice = (
            self._tokenizer.decode([int(token)] * count, skip_special_tokens=False)
            for count in (1, 2)
        )
        if not twice or "\ufffd" in once:  # Unknown, or a part of a character.
            return self._tokenizer.id_to_token(int(token))
        return twice[len(once) :]
