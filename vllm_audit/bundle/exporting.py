# SPDX-License-Identifier: Apache-2.0
"""Writes a provider's bundle. Each answer is checked first, as a reader will."""

import io
import json
import re
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from vllm_audit.bundle import archive
from vllm_audit.bundle.answer import Basis, BundledAnswer, Json, reading
from vllm_audit.bundle.archive import BadBundle, Manifest
from vllm_audit.bundle.review import Review
from vllm_audit.bundle.selection import read_bundled_answer, select_answers, timestamp
from vllm_audit.store.database import Database
from vllm_audit.store.dismissals import read_ledger
from vllm_verify.cli.exits import CommandError
from vllm_verify.display.html import templates_in

# The rest is for the report and the policies.
_MOST_LISTED_BYTES = archive.MOST_BYTES - 32 * 2**20
# That of a doubted validator, which is none of the reader's business.
_ADDRESS = re.compile(r"( at)? https?://[^\s,]+")
_templates = templates_in(Path(__file__).parent / "templates")


class Exported(NamedTuple):
    manifest: Manifest
    review: Review
    fingerprint: str

    @property
    def file_name(self) -> str:
        """Safe in any folder and header, whatever the provider is called."""
        name = "-".join(re.findall(r"[A-Za-z0-9]+", self.manifest.provider))
        return f"case-{name or 'provider'}-{self.manifest.exported_at[:10]}.zip"


def export(db: Database, name: str, number: int | None, target: IO[bytes]) -> Exported:
    with db.reading() as tx:
        ledger = read_ledger(tx, name, number)
        ids = select_answers(tx, name, ledger)
    review, seen, room = Review(), set[str](), _MOST_LISTED_BYTES
    policies: dict[str, Json] = {}
    with ExitStack() as stack:
        lists = [stack.enter_context(tempfile.TemporaryFile()) for _ in archive.LISTS]
        for answer_id in ids:
            # One read each, since a long one would keep SQLite's log from emptying.
            answer = read_bundled_answer(db, answer_id)
            if answer is None or answer.number > ledger.standing.last_number:
                continue
            _file_policies(answer, policies)
            if (size := sum(map(len, answer.lines()))) > room:
                continue
            if checked := _checked(answer, policies, seen):
                room -= size
                review.add(*checked)
                for file, line in zip(lists, checked[0].lines(), strict=True):
                    file.write(line)
        if not review.rows:
            raise CommandError(
                f"No answer of ledger {ledger.number} of {name} is kept."
            )
        manifest = Manifest(
            format=2,
            provider=name,
            state=ledger.state,
            why=_ADDRESS.sub("", ledger.why),
            ledger=ledger.number,
            dismissed=ledger.note is not None,
            exported_at=timestamp(time.time()),
            answers_checked=ledger.standing.checked,
            answers=len(review.rows),
        )
        report = _templates.get_template("report.html").render(
            case=manifest, review=review, standing=ledger.standing, policies=policies
        )
        texts = {archive.REPORT: report}
        texts |= {own: json.dumps(p, indent=2) + "\n" for own, p in policies.items()}
        files: dict[str, Any] = {n: io.BytesIO(t.encode()) for n, t in texts.items()}
        files |= zip(archive.LISTS, lists, strict=True)
        fingerprint = archive.write_archive(target, manifest, files)
    return Exported(manifest, review, fingerprint)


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


def _checked(
    answer: BundledAnswer, policies: dict[str, Json], seen: set[str]
) -> tuple[BundledAnswer, Basis] | None:
    """What an older version recorded may not give its result here. That is then left
    out, so that the bundle claims no more than it can show."""
    stated = replace(answer, recordings=None)
    for each in answer, stated, replace(stated, entry=None):
        keys = set(seen)
        try:
            with reading():
                basis = BundledAnswer.of_lines(each.lines()).repeat(policies, keys)
        except BadBundle:
            continue
        seen.update(keys)
        return each, basis
    return None
