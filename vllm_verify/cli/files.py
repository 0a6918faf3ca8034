# SPDX-License-Identifier: Apache-2.0
"""Checks the name of an output, and writes it whole."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from vllm_verify.cli.exits import CommandError
from vllm_verify.saved.text import STDIN


def check_output(output: str, inputs: Sequence[str]) -> Path:
    path = Path(output)
    if not path.parent.is_dir():
        raise CommandError(f"Cannot write {output}: its folder does not exist.")
    if path.is_dir():
        raise CommandError(f"Cannot write {output}: it is a folder.")
    if path.exists() and not os.access(path, os.W_OK):
        raise CommandError(f"Cannot write {output}: permission denied.")
    if not _is_special(path) and not os.access(path.resolve().parent, os.W_OK):
        raise CommandError(f"Cannot write {output}: its folder is not writable.")
    if path.exists() and any(p != STDIN and path.samefile(p) for p in inputs):
        raise CommandError(f"Cannot write {output}: it is one of the inputs.")
    return path


@contextmanager
def replacing(path: Path, is_private: bool = False) -> Iterator[IO[bytes]]:
    """If the writing fails, the old file stays as it was."""
    if _is_special(path):
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    opener = partial(os.open, mode=0o600 if is_private else 0o666)
    try:
        with open(draft, "xb", opener=opener) as file:
            if path.exists() and not is_private:
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _is_special(path: Path) -> bool:
    """A pipe or a device is written to, never replaced."""
    return path.exists() and not path.is_file()
