# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit export`: the case against one provider, as a zip."""

import argparse
import asyncio
from contextlib import closing

from vllm_audit.bundle.exporting import export
from vllm_audit.config.settings import Config
from vllm_audit.store.database import Database
from vllm_verify.cli.exits import CommandError
from vllm_verify.cli.files import check_output, replacing
from vllm_verify.display.text import counted, printable


async def run(args: argparse.Namespace, config: Config) -> int:
    # So that no slip replaces the database.
    if not args.output.lower().endswith(".zip"):
        raise CommandError(f"--output needs a name that ends in .zip: {args.output}")
    with (
        replacing(check_output(args.output, ()), is_private=True) as file,
        closing(Database(config.db, must_exist=True)) as db,
    ):
        done = await asyncio.to_thread(export, db, args.name, args.ledger, file)
    manifest, review, fingerprint = done
    lines = [
        f"{manifest.provider}: {manifest.state}. {manifest.why}",
        f"Wrote {args.output}, with {counted(manifest.answers, 'answer')}.",
        f"Its fingerprint is {fingerprint}.",
    ]
    if manifest.state == "fraud" and not review.repeats_fraud:
        lines += review.what_is_not()
    lines.append("It holds your prompts and their answers. Read it before you send it.")
    print("\n".join(map(printable, lines)))
    return 0
