# SPDX-License-Identifier: Apache-2.0
"""Opens a file as text, however it was saved."""

import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

STDIN = "-"

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zX": "xz",
    b"BZh": "bzip2",
}


class Unreadable(Exception):
    """A file, or the rest of it, cannot be read."""


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    try:
        # Not sys.stdin.buffer: Python aborts at exit if a thread is waiting on that.
        source = sys.stdin.fileno() if path == STDIN else path
        with open(source, "rb", closefd=path != STDIN) as file:
            plain: Any = file
            if file.peek().startswith(_GZIP):
                plain = gzip.GzipFile(fileobj=file)
            head = plain.peek(4)
            for magic, name in _OTHER_ARCHIVES.items():
                if head.startswith(magic):
                    raise Unreadable(f"This is a {name} file; unpack it first.")
            encoding = json.detect_encoding(head)
            # Bad bytes become surrogates, so that they spoil only their own record.
            errors = "surrogateescape" if "utf-8" in encoding else "surrogatepass"
            yield io.TextIOWrapper(plain, encoding, errors)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Unreadable(f"The gzip data is damaged or cut short: {error}.") from None
    except UnicodeDecodeError as error:
        raise Unreadable(f"The {error.encoding} text has {error.reason}.") from None
    except OSError as error:
        raise Unreadable(f"The file cannot be read: {error.strerror}.") from None


def display_name(path: str) -> str:
    return "<stdin>" if path == STDIN else path


def check_inputs(paths: Sequence[str]) -> None:
    """Find a mistyped name now, and not after hours on the files before it."""
    if paths.count(STDIN) > 1:
        raise Unreadable("Standard input can be read only once.")
    for path in paths:
        if path != STDIN and os.path.isdir(path):
            raise Unreadable(f"{path} is a folder; name the files in it.")
        if path != STDIN and not os.path.exists(path):
            raise Unreadable(f"{path} does not exist.")
