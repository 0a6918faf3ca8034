# SPDX-License-Identifier: Apache-2.0
"""Reads saved `{request, response}` records, one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.entrypoints.cli.validate.executors import Executor, find_executor
from vllm.entrypoints.cli.validate.exits import CommandError
from vllm.entrypoints.cli.validate.files import (
    check_inputs,
)
from vllm.validation.verdicts import BadRequest
from vllm.validation.wire.document import (
    MAX_BODY_BYTES,
    BodyMeter,
    decode_document,
    decode_packed,
)
from vllm.validation.wire.request import Case, read_case
from vllm_audit.files.splitting import Piece, split_objects
from vllm_audit.files.text import Unreadable, display_name, open_text

_BODY_FIELDS = (
    "request",
    "response",
    "signature",
    "public_key",
    "stages",
    "per_position",
    "profile",
    "draw",
    "model",
)
Options = Mapping[str, Any]


class Place(NamedTuple):
    file: str
    line: int | None = None
    size: int = 0
    """Stored bytes that were read since the place before, for the progress bar."""

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Record:
    place: Place
    executor: Executor
    body: dict[str, Any]
    """As the endpoint takes it."""
    case: Case


@dataclass(frozen=True)
class Failure:
    """A record that got no verdict."""

    place: Place
    detail: str
    stops_run: bool = False


def read_records(
    paths: Sequence[str], request_path: str | None = None, **options: Any
) -> Iterator[Record | Failure]:
    """With `request_path`, each file is one response to that request.
    `options` that are not None replace those fields of each record."""
    options = {name: value for name, value in options.items() if value is not None}
    check_inputs([*paths, request_path] if request_path else paths)
    if request_path is None:
        return (record for path in paths for record in _read_file(path, options))
    try:
        request = decode_document(_encoded(_read_whole(request_path)[0]))
    except (BadRequest, Unreadable) as error:
        raise CommandError(f"{display_name(request_path)}: {error}") from None
    return (_read_response(path, {"request": request, **options}) for path in paths)


def _read_file(path: str, options: Options) -> Iterator[Record | Failure]:
    name, line, done = display_name(path), None, 0
    try:
        with open_text(path) as (text, stored):
            for piece in split_objects(text):
                line, size, done = (
                    piece.line,
                    stored.bytes_read - done,
                    stored.bytes_read,
                )
                yield _read_piece(Place(name, line, size), piece, options)
    except Unreadable as error:
        lost = f" Nothing after the record on line {line} was read." if line else ""
        yield Failure(Place(name), f"{error}{lost}")
    else:
        if line is None:
            yield Failure(Place(name), "The file holds no record.")


def _read_piece(place: Place, piece: Piece, options: Options) -> Record | Failure:
    if piece.problem:
        return Failure(place, piece.problem)
    try:
        BodyMeter().add(data := _encoded(piece.text))
        return _record(place, decode_packed(data) | options)
    except BadRequest as error:
        return Failure(place, str(error))


def _read_response(path: str, fields: Options) -> Record | Failure:
    name = display_name(path)
    try:
        response, size = _read_whole(path)
        _encoded(response)
        return _record(Place(name, 1, size), {**fields, "response": response})
    except (BadRequest, Unreadable) as error:
        return Failure(Place(name), str(error))


def _record(place: Place, fields: dict[str, Any]) -> Record:
    for name in ("request", "response"):
        if name not in fields:
            hint = " For a bare response, add --request." if "choices" in fields else ""
            raise BadRequest(f"The record has no `{name}`.{hint}")
    body = {name: fields[name] for name in _BODY_FIELDS if name in fields}
    if isinstance(body["request"], str):  # A proxy logs the bytes that it saw.
        body["request"] = decode_document(_encoded(body["request"]))
    case = read_case(body)
    executor = find_executor(fields.get("executor"), case.public_key, place.file)
    return Record(place, executor, body, case)


def _read_whole(path: str) -> tuple[str, int]:
    with open_text(path) as (text, stored):
        content = text.read(MAX_BODY_BYTES + 1)
    if len(content) > MAX_BODY_BYTES:
        raise BadRequest(f"The file is over the limit of {MAX_BODY_BYTES} bytes.")
    if not content or content.isspace():
        raise BadRequest("The file is empty.")
    return content, stored.bytes_read


def _encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        # A guess at the code page could change the answer's text, which is fraud.
        before = text[max(error.start - 20, 0) : error.start]
        raise BadRequest(
            f"The text after {before!r} is not valid Unicode; save the file as UTF-8."
        ) from None
