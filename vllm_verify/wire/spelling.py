# SPDX-License-Identifier: Apache-2.0
"""Finds an option that is misspelt, and would otherwise be passed over in silence."""

import re
from collections.abc import Collection

from vllm_verify.verdicts import BadRequest

_LONGEST_NAME = 20


def refuse_misspelt(names: Collection[str], options: Collection[str]) -> None:
    """A name that is not close to an option is the caller's own, such as `executor`."""
    unknown = (n for n in names if n not in options and len(n) <= _LONGEST_NAME)
    for name in filter(str.isascii, unknown):
        own = _less_a_letter(name)
        for option in options:
            if option not in names and own & _less_a_letter(option):
                raise BadRequest(f"`{name}` is no option. Did you mean `{option}`?")


def _less_a_letter(name: str) -> set[str]:
    """Two names share one of these if a letter is added, lost, changed or moved."""
    letters = re.sub("[^a-z]", "", name.lower())
    return {letters[:at] + letters[at + 1 :] for at in range(len(letters) + 1)}
