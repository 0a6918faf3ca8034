# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit check`, of a bundle."""

import argparse
import json
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from vllm_audit.bundle.archive import (
    RECORDS,
    Archive,
    BadBundle,
    judge_version,
    open_archive,
    reading,
)
from vllm_audit.bundle.review import THRESHOLD, Review, review_archive
from vllm_audit.bundle.stage_1 import replay_artifacts
from vllm_audit.checking.references import read_policy
from vllm_verify.cli.exits import CommandError, Exit
from vllm_verify.cli.terminal import json_line
from vllm_verify.display.text import counted, printable
from vllm_verify.wire.document import decode_document

_WARNING = "The bundle holds prompts and answers. Guard it as you would those."
_NO_PROOF = (
    "Nobody has signed it, so this does not show that the provider gave these answers, "
    "or that the reference ran the real model."
)
_UNBOUND = (
    "Without the fork, only the bundle's own hashes tie the answers that have an "
    "artifact to their scores."
)
# These would change the finding, and the bundle has its own.
_NOT_OFFLINE = "draw", "sampler", "model", "request", "report", "similarity"
_OF_AN_ANSWER = "time", "request_ids", "verdict", "reason", "basis", "difference"


def check_bundle(
    args: argparse.Namespace, out: TextIO, check_live: Callable[[], int] | None
) -> int:
    """With `check_live`, its records get the check of any saved answers."""
    path, *others = args.files
    if others:
        raise CommandError("Check a bundle by itself.")
    given = [name for name in _NOT_OFFLINE if getattr(args, name)]
    if given and check_live is None:
        raise CommandError(f"With a bundle, --{given[0]} needs --reference or --url.")
    try:
        with open_archive(path) as archive:
            if not archive.manifest.own_prompts:
                print(f"vllm-audit: {_WARNING}", file=sys.stderr)
            if check_live is None:
                return _check_offline(archive, args, out)
            with tempfile.TemporaryDirectory() as folder:
                args.files = [str(copy := Path(folder, RECORDS))]
                _copy_records(archive, copy)
                return check_live()
    except BadBundle as error:
        raise CommandError(f"{path} does not check. {error}") from None


def _copy_records(archive: Archive, target: Path) -> None:
    """Those of format 1 may lack their policy."""
    policy = archive.read_policies().get("policy.json")
    with reading(), archive.open(RECORDS) as source, target.open("w") as file:
        for line in source:
            print(json.dumps({"policy": policy} | decode_document(line)), file=file)


def _check_offline(archive: Archive, args: argparse.Namespace, out: TextIO) -> Exit:
    case, policy = archive.manifest, args.policy and read_policy(args.policy)
    logging.disable(logging.ERROR)  # Damaged numbers are reported, with no traceback.
    try:
        review = review_archive(archive, args.trust_policy, policy)
    finally:
        logging.disable(logging.NOTSET)
    has_artifacts = any(row.is_contract for row in review.rows)
    is_bound = not has_artifacts or replay_artifacts(archive, review)
    repeats, today = review.repeats(case.state), review.standing
    found: dict[str, Any] = {
        "object": "bundle",
        "provider": case.provider,
        "state": case.state,
        "repeats": repeats,
        "repeats_fraud": repeats and case.state == "fraud",
        "today": {"state": today.state, "why": today.why} if today.checked else None,
        "resembles": today.ledger.resembles,
        "dismissed": case.dismissed,
        "fingerprint": archive.fingerprint,
        "log10_evidence": review.log10_repeated,
        "log10_bound": THRESHOLD,
        "answers": [{n: getattr(row, n) for n in _OF_AN_ANSWER} for row in review.rows],
        "assumptions": list(review.assumptions()),
        "limits": [
            *_differences(review, case.judge == judge_version()),
            *review.why_not(case.state),
            *([] if is_bound else [_UNBOUND]),
            _NO_PROOF,
        ],
    }
    lines = [json_line(found)] if args.json else map(printable, _lines(found, review))
    print(*lines, sep="\n", file=out)
    return Exit.FRAUD if found["repeats_fraud"] else Exit.INCONCLUSIVE


def _differences(review: Review, has_same_judge: bool) -> Iterator[str]:
    if not (rows := review.differing):
        return
    cause = "Another release made the bundle, or it was edited."
    if has_same_judge:
        cause = "They were judged under another policy here."
    yield (
        f"{counted(len(rows), 'answer')} came out otherwise than stated. {cause} "
        f"Answer {review.rows.index(rows[0]) + 1}: {rows[0].difference}"
    )


def _lines(found: dict[str, Any], review: Review) -> Iterator[str]:
    state = found["state"]
    finding = f"the bundle says {state}, which is no finding of fraud."
    if found["repeats"]:
        finding = f"{state}. The finding is repeated."
    elif state in ("fraud", "suspect"):
        finding = f"the bundle says {state}, but that cannot be repeated as stated."
    yield f"{found['provider']}: {finding}"
    if found["dismissed"]:
        yield "  Its sender has since dismissed it."
    yield from (f"  {line}" for line in review.what_is_repeated())
    yield from (f"  {row.reason}: {row.detail}" for row in review.proofs[:1])
    if today := found["today"]:
        yield f"  From these alone, today's judge says {today['state']}. {today['why']}"
    if review.log10_repeated > 0:
        yield (
            f"  They give odds of 10^{review.log10_repeated:.1f} to 1 against it. "
            f"Fraud needs 10^{THRESHOLD:g}."
        )
    yield "It assumes:"
    yield from (f"  {line}" for line in found["assumptions"])
    yield from (*found["limits"], f"Its fingerprint is {found['fingerprint']}.")
