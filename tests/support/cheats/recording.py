# SPDX-License-Identifier: Apache-2.0
"""One text, with the logits that several models give along it."""

from dataclasses import dataclass

import torch

from tests.support.cheats.models import Job


@dataclass(frozen=True)
class Recording:
    job: Job
    tokens: list[int]
    logits: dict[str, torch.Tensor]
    """[len(tokens), columns] by model: the validator's is `real`, and the one that
    drew the tokens is `writer`."""
    ids: torch.Tensor | None = None
    """The token of each column, unless the columns are the whole vocabulary."""

    def columns(self, tokens: list[int]) -> list[int]:
        """What stands for each position's token, from the first position on."""
        if self.ids is None:
            return tokens
        found = self.ids[: len(tokens)] == torch.tensor(tokens)[:, None]
        return found.int().argmax(1).tolist()
