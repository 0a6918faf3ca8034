# SPDX-License-Identifier: Apache-2.0
"""Writes a provider's bundle. Each answer is checked first, as a reader will."""

import io
import json
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import IO, Any

from vllm_audit.bundle import archive, selection
from vllm_audit.bundle.answer import Basis, BundledAnswer, Json, Repeated
from vllm_audit.bundle.archive import BadBundle, Manifest, reading
from vllm_audit.bundle.pooling import OwnSum
from vllm_audit.bundle.report import exhibit_of, render
from vllm_audit.bundle.review import Review
from vllm_audit.store.cases import LedgerChange
from vllm_audit.store.database import Database
from vllm_audit.store.dismissals import NumberedLedger, read_ledger
from vllm_verify.cli.exits import CommandError

# The rest is for the report and the policies.
_MOST_LISTED_BYTES = archive.MOST_BYTES - 32 * 2**20


def file_name_for(provider: str) -> str:
    """Safe in any folder and header, whatever the provider is called."""
    name = "-".join(re.findall(r"[A-Za-z0-9]+", provider)) or "provider"
    return f"case-{name}-{selection.timestamp(time.time())[:10]}.zip"


def export(
    db: Database,
    name: str,
    number: int | None,
    own_prompts: bool,
    target: IO[bytes],
    file_name: str,
) -> tuple[Manifest, Review, str]:
    """Returns its fingerprint last. With `own_prompts`, all that it holds and says is
    of those answers alone."""
    with db.reading() as tx:
        ledger = read_ledger(tx, name, number)
        ids = [] if own_prompts else selection.select_answers(tx, name, ledger)
    answers, alone = _read(db, ids, ledger), OwnSum()
    if own_prompts:
        if not (ids := selection.select_own_prompts(db, name, ledger)):
            raise CommandError(
                f"No recent answer of {name} is to a prompt of our own. Probe it "
                "first, with the command on its page."
            )
        answers = _in_a_ledger_of_their_own(_read(db, ids, ledger), alone)
    review, exhibits, room = Review({}, True), [], _MOST_LISTED_BYTES
    with ExitStack() as stack:
        lists = [stack.enter_context(tempfile.TemporaryFile()) for _ in archive.LISTS]
        for answer in answers:
            _file_policies(answer, review.policies)
            if (size := sum(map(len, answer.lines()))) <= room:
                room -= size
                review.add(answer, _repeated(answer, review))
                exhibits.append(exhibit_of(answer))
                for file, line in zip(lists, answer.lines(), strict=True):
                    file.write(line)
        if not review.rows:
            raise CommandError(
                f"No answer of ledger {ledger.number} of {name} is kept."
            )
        if own_prompts:
            own = alone.standing
            ledger = ledger._replace(standing=own, state=own.state, why=own.why)
        manifest = Manifest(
            format=archive.FORMAT,
            judge=None if review.differing else archive.judge_version(),
            provider=name,
            state=ledger.state,
            why=_without_addresses(ledger),
            ledger=ledger.number,
            dismissed=ledger.note is not None,
            own_prompts=own_prompts,
            exported_at=selection.timestamp(time.time()),
            answers_checked=ledger.standing.checked,
            answers=len(review.rows),
        )
        texts = {n: json.dumps(p, indent=2) + "\n" for n, p in review.policies.items()}
        page = render(file_name, manifest, review, ledger.standing, exhibits)
        texts[archive.REPORT] = page
        files: dict[str, Any] = {n: io.BytesIO(t.encode()) for n, t in texts.items()}
        files |= zip(archive.LISTS, lists, strict=True)
        return manifest, review, archive.write_archive(target, manifest, files)


def _read(
    db: Database, ids: list[str], ledger: NumberedLedger
) -> Iterator[BundledAnswer]:
    for answer_id in ids:
        # One read each, since a long one would keep SQLite's log from emptying.
        answer = selection.read_bundled_answer(db, answer_id)
        if answer and answer.number <= ledger.standing.last_number:
            yield answer


def _in_a_ledger_of_their_own(
    answers: Iterable[BundledAnswer], alone: OwnSum
) -> Iterator[BundledAnswer]:
    for answer in answers:
        if answer.entry and not answer.entry.is_left_out:
            before = alone.standing.ledger.model_copy(deep=True)
            alone.add(answer, answer.result)
            after = alone.standing.ledger.model_copy(deep=True)
            entry = LedgerChange(before=before, after=after)
            entry.repeats = answer.entry.repeats
            yield replace(answer, number=alone.standing.checked, entry=entry)


def _without_addresses(ledger: NumberedLedger) -> str:
    why = ledger.why
    for likeness in ledger.standing.ledger.lineup.values():
        why = why.replace(likeness.problem or "", "")
    return selection.ADDRESS.sub("", why).strip()


def _file_policies(answer: BundledAnswer, policies: dict[str, Json]) -> None:
    """Each recording gets the name of its policy's file, in place of the policy."""
    for recording in answer.recordings or ():
        own = recording["policy"]
        name = next((name for name, each in policies.items() if each == own), None)
        if name is None and len(policies) == archive.MOST_POLICIES:
            answer.recordings = None
            return
        suffix = f"-{len(policies) + 1}" if policies else ""
        name = name or f"policy{suffix}.json"
        policies[name], recording["policy"] = own, name


def _repeated(answer: BundledAnswer, review: Review) -> Repeated:
    """A recording that this release cannot read is left out."""
    with suppress(BadBundle), reading():
        return review.repeat(BundledAnswer.of_lines(answer.lines()))
    answer.recordings = None
    return Repeated(Basis.STATED, answer.result)
