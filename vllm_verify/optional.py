# SPDX-License-Identifier: Apache-2.0
"""The heavy libraries, which `pip install ./vllm_audit` brings only as extras."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


def how_to_install(extra: str) -> str:
    return f'pip install "./vllm_audit[{extra}]"'


@contextmanager
def needing_extra(
    extra: str, purpose: str, error: Callable[[str], Exception]
) -> Iterator[None]:
    """Raises `error` with the command to run, if the block cannot import a module."""
    try:
        yield
    except ModuleNotFoundError as missing:
        raise error(
            f"{purpose} needs `{missing.name}`, which comes with an extra: "
            + how_to_install(extra)
        ) from None
