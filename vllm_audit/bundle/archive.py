# SPDX-License-Identifier: Apache-2.0
"""The files of a bundle. One may come from anyone, so it is never unpacked to disk."""

import hashlib
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel, Field, ValidationError

import vllm_verify
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.document import decode_document
from vllm_verify.wire.shapes import Json

FORMAT = 2
MANIFEST, REPORT = "case.json", "report.html"
# Each has one line for each answer.
RECORDS, VERDICTS, NUMBERS = "records.jsonl", "verdicts.jsonl", "reference.jsonl"
LISTS = RECORDS, VERDICTS, NUMBERS
MOST_ANSWERS, MOST_BYTES, MOST_POLICIES = 2000, 512 * 2**20, 32
_MOST_ENTRIES, _MOST_SMALL_BYTES = 200, 2**20
_TOO_LARGE = f"It holds over {MOST_BYTES // 2**20} MiB, which no bundle does."
# What an operating system adds when a folder is zipped again.
_LITTER = re.compile(r"(.*/)?(__MACOSX/.*|\.DS_Store|Thumbs\.db|desktop\.ini|)")
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError


class BadBundle(Exception):
    """The message says why it does not check."""


@contextmanager
def reading() -> Iterator[None]:
    """Anyone may have written the lines, so they may hold anything."""
    try:
        yield
    except BadRequest as error:
        raise BadBundle(str(error)) from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise BadBundle("It is not in the form of a bundle.") from None


class Manifest(BaseModel):
    format: int = 1
    judge: str | None = None
    """The `judge_version` that gives each result as it is stated."""
    provider: str
    state: str
    why: str
    ledger: int
    dismissed: bool = False
    own_prompts: bool = False
    exported_at: str
    answers_checked: int
    answers: int = Field(ge=1, le=MOST_ANSWERS)
    """Those in the bundle."""
    sha256: dict[str, str] = {}
    """Of each other file."""


@cache
def judge_version() -> str:
    """Under the same one, a result that comes out otherwise has been edited."""
    sources = sorted(Path(vllm_verify.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]


def is_zip(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"


def write_archive(
    target: IO[bytes], manifest: Manifest, files: dict[str, IO[bytes]]
) -> str:
    """Return its fingerprint."""
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, file in files.items():
            file.seek(0)
            digest = hashlib.sha256()
            with archive.open(_entry(name, manifest), "w") as member:
                while part := file.read(2**20):
                    digest.update(part)
                    member.write(part)
            manifest.sha256[name] = digest.hexdigest()
        text = json.dumps(manifest.model_dump(), indent=2).encode() + b"\n"
        archive.writestr(_entry(MANIFEST, manifest), text)
    return hashlib.sha256(text).hexdigest()


def _entry(name: str, manifest: Manifest) -> zipfile.ZipInfo:
    when: Any = tuple(map(int, re.findall(r"\d+", manifest.exported_at)[:6]))
    entry = zipfile.ZipInfo(name, when)
    entry.compress_type, entry.external_attr = zipfile.ZIP_DEFLATED, 0o100600 << 16
    return entry


class Archive:
    """One whose files are all as its manifest has them."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._entries = archive, _own_entries(archive)
        text = self._read_small(MANIFEST)
        self.fingerprint = hashlib.sha256(text).hexdigest()
        try:
            self.manifest = Manifest.model_validate_json(text)
        except ValidationError:
            cause = "It is damaged, or of a newer vllm-audit."
            raise BadBundle(f"{MANIFEST} cannot be read. {cause}") from None
        hashes = self.manifest.sha256
        for name in sorted({*hashes, *LISTS, REPORT} - self._entries.keys()):
            raise BadBundle(f"It has no {name[:80]}.")
        for name in sorted(self._entries.keys() - {MANIFEST}):
            if name not in hashes:
                raise BadBundle(f"{name[:80]} was added to it.")
            with self.open(name) as file:
                digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
            if digest.hexdigest() != hashes[name]:
                raise BadBundle(f"{name} was changed after it was exported.")

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(self._entries[name])

    def _read_small(self, name: str) -> bytes:
        if self._entries[name].file_size > _MOST_SMALL_BYTES:
            raise BadBundle(f"{name} is over 1 MiB.")
        with self.open(name) as file:
            return file.read(_MOST_SMALL_BYTES)

    def read_policies(self) -> dict[str, Json]:
        names = (name for name in self._entries if name.startswith("policy"))
        with reading():
            return {name: decode_document(self._read_small(name)) for name in names}

    def lines(self) -> Iterator[list[bytes]]:
        """Those of each answer, in the order of LISTS."""
        with self.open(RECORDS) as a, self.open(VERDICTS) as b, self.open(NUMBERS) as c:
            for is_due in [True] * self.manifest.answers + [False]:
                lines = [file.readline(MOST_BYTES) for file in (a, b, c)]
                if any(bool(line) != is_due for line in lines):
                    raise BadBundle("Answers were added to it, or taken out.")
                if is_due:
                    yield lines


@contextmanager
def open_archive(path: str) -> Iterator[Archive]:
    if os.path.getsize(path) > MOST_BYTES:
        raise BadBundle(_TOO_LARGE)
    try:
        with zipfile.ZipFile(path) as archive:
            yield Archive(archive)
    except _DAMAGE:
        raise BadBundle("The zip is damaged or cut short.") from None


def _own_entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    entries = archive.infolist()
    if len(entries) > _MOST_ENTRIES:
        raise BadBundle(f"It has over {_MOST_ENTRIES} files, so it is no bundle.")
    entries = [entry for entry in entries if not _LITTER.fullmatch(entry.filename)]
    names = [entry.filename for entry in entries]
    manifest = next((n for n in names if n.rpartition("/")[2] == MANIFEST), None)
    if manifest is None:
        raise BadBundle(
            f"It has no {MANIFEST}. A zip of records must be unpacked first."
        )
    folder = manifest.removesuffix(MANIFEST)
    own = {entry.filename.removeprefix(folder): entry for entry in entries}
    if len(own) < len(entries):
        raise BadBundle("It has two files of one name.")
    # zipfile reads no more than an entry's stated size, with these two methods.
    if sum(entry.file_size for entry in entries) > MOST_BYTES:
        raise BadBundle(_TOO_LARGE)
    plain = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
    if any(e.flag_bits & 1 or e.compress_type not in plain for e in entries):
        raise BadBundle("It is encrypted, or packed by another method than deflate.")
    return own
