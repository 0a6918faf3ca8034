# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit export`: the case against one provider, as a zip."""

import argparse
import asyncio
import os
import tempfile
from contextlib import closing
from pathlib import Path

from vllm_audit.bundle.exporting import export
from vllm_audit.config.settings import Config, ConfigError
from vllm_audit.store.database import Database
from vllm_verify.cli.exits import CommandError
from vllm_verify.cli.files import check_output
from vllm_verify.display.text import counted, printable


async def run(args: argparse.Namespace, config: Config) -> int:
    if not args.output.lower().endswith(
        ".zip"
    ):  # So that no slip replaces the database.
        raise ConfigError(f"--output needs a name that ends in .zip: {args.output}")
    try:
        path = check_output(args.output, ()).resolve()
    except CommandError as error:
        raise ConfigError(str(error)) from None
    handle, draft = tempfile.mkstemp(".tmp", ".", path.parent)  # Only we may read it.
    try:
        with os.fdopen(handle, "wb") as file:  # noqa: SIM117
            with closing(Database(config.db, must_exist=True)) as db:
                done = await asyncio.to_thread(export, db, args.name, args.ledger, file)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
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
