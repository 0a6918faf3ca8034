# SPDX-License-Identifier: Apache-2.0
"""What a served reference needs of a tokenizer, wherever that runs."""

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np

from vllm_verify.references import Vocabulary
from vllm_verify.scores.lists import LARGEST_VOCABULARY
from vllm_verify.wire.shapes import Json


class Tokenizer(Vocabulary):
    size: int = LARGEST_VOCABULARY
    context: int | None = None
    defaults: Mapping[str, float] = {}
    end_ids: frozenset[int] = frozenset()
    reads_clock: bool = False
    renders_chats: bool = False

    @abstractmethod
    async def prompt(self, fields: Json) -> list[int]:
        """Of what `prompt_fields` gives. It raises BadRequest if they are wrong."""

    def notice(self, ids: np.ndarray) -> None:
        """Tokens that `ids_of` is likely to be asked about."""

    async def check(self) -> None:
        """Raises ReferenceFailed if it no longer does what it did at first."""
