# SPDX-License-Identifier: Apache-2.0
"""Reads saved `{request, response}` records, one at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from vllm_verify.policies.chosen import as_choice, read_choice
from vllm_verify.policies.policy import Policy
from vllm_verify.policies.stated import within_built_in
from vllm_verify.saved.executors import Executor, find_executor
from vllm_verify.saved.splitting import Piece, split_objects
from vllm_verify.saved.text import Unreadable, check_inputs, display_name, open_text
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.bare_jobs import is_replay_alone
from vllm_verify.wire.document import (
    MAX_BODY_BYTES,
    BodyMeter,
    Decode,
    decode_document,
    decode_metered,
)
from vllm_verify.wire.request import Job
from vllm_verify.wire.spelling import refuse_misspelt

_BODY_FIELDS = "request", "response", "signature", "public_key", "stages", "profile"
_REPLAYS = "reference", "suspects"
_OPTIONS = "per_position", "draw", "model", "sampler", "fallback", "policy", *_REPLAYS
# A log has fields of its own, but none that is close to one of these.
_NEVER_DROPPED = "policy", "profile", "signature", "public_key"
# A record's writer may have made these up, so a configured reference outranks them.
NO_RECORDED_LOGPROBS = dict.fromkeys(_REPLAYS)
T = TypeVar("T")


class Place(NamedTuple):
    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Record:
    place: Place
    executor: Executor
    body: dict[str, Any]
    """As the endpoint takes it."""
    job: Job
    stated_policy: Policy | None = None
    """The record's own, unless an option replaced it."""


@dataclass(frozen=True)
class Failure:
    """A record that got no verdict."""

    place: Place
    detail: str
    stops_run: bool = False
    executor: Executor | None = None


class Unread(NamedTuple):
    """A record that has been found in its file. Another process can decode it."""

    place: Place
    read: Callable[[], Record | Failure]

    def __call__(self) -> Record | Failure:
        return self.read()


def read_records(
    paths: Sequence[str],
    request_path: str | None = None,
    kind: type[Job] = Job,
    **options: Any,
) -> Iterator[Record | Failure]:
    """With `request_path`, each file is one response to that request.
    `options` that are not None replace those fields of each record."""
    return (read() for read in find_records(paths, request_path, kind, **options))


def find_records(
    paths: Sequence[str], request_path: str | None, kind: type[Job], **options: Any
) -> Iterator[Unread]:
    read = record_reader(kind, **options)
    check_inputs([*paths, request_path] if request_path else paths)
    if request_path is None:
        return (unread(*found, read, kind.decode) for found in _pieces(paths))
    try:
        request = decode_document(_encoded(_read_whole(request_path)))
    except (BadRequest, Unreadable) as error:
        raise Unreadable(f"{display_name(request_path)}: {error}") from None
    return (
        Unread(Place(display_name(path)), partial(_read_response, path, request, read))
        for path in paths
    )


def record_reader(kind: type[Job], **options: Any) -> Callable[..., Record | Failure]:
    """Of a place and a record's fields."""
    given = {name: value for name, value in options.items() if value is not None}
    return partial(_read_record, kind, given)


def unread(
    place: Place,
    piece: Piece,
    read: Callable[..., Any],
    decode: Decode = decode_metered,
) -> Unread:
    return Unread(place, partial(_read_piece, place, piece, read, decode))


def read_objects(
    paths: Sequence[str], read: Callable[[Place, dict[str, Any]], T]
) -> Iterator[T | Failure]:
    """What `read` makes of each JSON object. It may raise BadRequest."""
    return (_read_piece(*found, read, decode_metered) for found in _pieces(paths))


def _pieces(paths: Sequence[str]) -> Iterator[tuple[Place, Piece]]:
    for path in paths:
        name, line = display_name(path), None
        try:
            with open_text(path) as text:
                for piece in split_objects(text):
                    line = piece.line
                    yield Place(name, line), piece
        except Unreadable as error:
            lost = f" Nothing after the record on line {line} was read." if line else ""
            yield Place(name), Piece(0, problem=f"{error}{lost}")
        else:
            if line is None:
                yield Place(name), Piece(0, problem="The file holds no record.")


def _read_record(
    kind: type[Job], options: dict[str, Any], place: Place, fields: dict[str, Any]
) -> Record | Failure:
    executor = partial(find_executor, fields.get("executor"), file=place.file)
    try:
        body, stated = body_of(fields | options), None
        if "policy" in body.keys() - options:
            with suppress(BadRequest):  # The judge refuses it, if it comes to be used.
                stated = read_choice(body["policy"])
        if stated and not options.get("trusts_policy"):
            body["policy"] = as_choice(within_built_in(stated))
        job = kind.read(body)
    except BadRequest as error:
        return Failure(place, str(error), executor=executor(None))
    return Record(place, executor(job.public_key), body, job, stated)


def body_of(fields: dict[str, Any]) -> dict[str, Any]:
    """What a validator takes of a saved record."""
    for name in ("request", "response"):
        if name not in fields and not is_replay_alone(fields):
            hint = " For a bare response, add --request." if "choices" in fields else ""
            raise BadRequest(f"The record has no `{name}`.{hint}")
    refuse_misspelt(fields, _NEVER_DROPPED)
    body = {name: fields[name] for name in _BODY_FIELDS + _OPTIONS if name in fields}
    if isinstance(body["request"], str):  # A proxy logs the bytes that it saw.
        body["request"] = decode_document(_encoded(body["request"]))
    return body


def _read_piece(
    place: Place, piece: Piece, read: Callable[..., T], decode: Decode
) -> T | Failure:
    if piece.problem:
        return Failure(place, piece.problem)
    try:
        BodyMeter().add(data := _encoded(piece.text))
        return read(place, decode(data))
    except BadRequest as error:
        return Failure(place, str(error))


def _read_response(path: str, request: Any, read: Callable[..., T]) -> T | Failure:
    name = display_name(path)
    try:
        response = _read_whole(path)
        _encoded(response)
        return read(Place(name, 1), {"request": request, "response": response})
    except (BadRequest, Unreadable) as error:
        return Failure(Place(name), str(error))


def _read_whole(path: str) -> str:
    with open_text(path) as text:
        content = text.read(MAX_BODY_BYTES + 1)
    if len(content) > MAX_BODY_BYTES:
        raise BadRequest(f"The file is over the limit of {MAX_BODY_BYTES} bytes.")
    if not content or content.isspace():
        raise BadRequest("The file is empty.")
    return content


def _encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        # A guess at the code page could change the answer's text, which is fraud.
        before = text[max(error.start - 20, 0) : error.start]
        raise BadRequest(
            f"The text after {before!r} is not valid Unicode; save the file as UTF-8."
        ) from None
