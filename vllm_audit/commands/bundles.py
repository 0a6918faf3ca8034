# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit check`, of a bundle."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from vllm_audit.bundle.archive import RECORDS, Archive, BadBundle, open_archive
from vllm_audit.bundle.checking import review_archive
from vllm_audit.bundle.review import Review
from vllm_audit.bundle.stage_1 import replay_artifacts
from vllm_verify.cli.exits import CommandError, Exit
from vllm_verify.cli.terminal import json_line
from vllm_verify.display.text import printable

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
_NOT_OFFLINE = "policy", "draw", "sampler", "model", "request", "report", "similarity"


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
            print(f"vllm-audit: {_WARNING}", file=sys.stderr)
            if check_live is None:
                return _check_offline(archive, args.json, out)
            with tempfile.TemporaryDirectory() as folder:
                args.files = [str(copy := Path(folder, RECORDS))]
                with archive.open(RECORDS) as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
                return check_live()
    except BadBundle as error:
        raise CommandError(f"{path} does not check. {error}") from None


def _check_offline(archive: Archive, as_json: bool, out: TextIO) -> Exit:
    review, case = review_archive(archive), archive.manifest
    has_artifacts = any(row.is_contract for row in review.rows)
    is_bound = not has_artifacts or replay_artifacts(archive, review)
    is_claimed = case.state == "fraud"
    limits = review.what_is_not() if is_claimed and not review.repeats_fraud else []
    found: dict[str, Any] = {
        "object": "bundle",
        "provider": case.provider,
        "state": case.state,
        "repeats_fraud": is_claimed and review.repeats_fraud,
        "resembles": review.resembles,
        "dismissed": case.dismissed,
        "fingerprint": archive.fingerprint,
        "log10_evidence": review.log10_repeated,
        "log10_bound": review.ledger.threshold,
        "answers": [
            {
                name: getattr(row, name)
                for name in ("time", "request_ids", "verdict", "reason", "basis")
            }
            for row in review.rows
        ],
        "limits": [*limits, *([] if is_bound else [_UNBOUND]), _NO_PROOF],
    }
    lines = [json_line(found)] if as_json else map(printable, _lines(found, review))
    print(*lines, sep="\n", file=out)
    return Exit.FRAUD if found["repeats_fraud"] else Exit.INCONCLUSIVE


def _lines(found: dict[str, Any], review: Review) -> list[str]:
    finding = "fraud. The finding is repeated."
    if found["state"] != "fraud":
        finding = f"the bundle says {found['state']}, which is no finding of fraud."
    elif not found["repeats_fraud"]:
        finding = "the bundle says fraud, but that cannot be repeated here."
    lines = [f"{found['provider']}: {finding}"]
    if found["dismissed"]:
        lines.append("  Its sender has since dismissed it.")
    lines += (f"  {line}" for line in review.what_is_repeated())
    lines += (f"  {row.reason}: {row.detail}" for row in review.proofs[:1])
    if review.log10_stated > 0:
        lines.append(
            f"  They repeat evidence of 10^{review.log10_repeated:.1f}. Fraud needs "
            f"10^{review.ledger.threshold:g}."
        )
    return [*lines, f"Its fingerprint is {found['fingerprint']}.", *found["limits"]]
