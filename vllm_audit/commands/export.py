# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit export`: the case against one provider, as a zip."""

import argparse
import asyncio
from contextlib import closing
from pathlib import Path

from vllm_audit.bundle.exporting import export
from vllm_audit.config.settings import Config
from vllm_audit.store.database import Database
from vllm_verify.cli.exits import CommandError
from vllm_verify.cli.files import check_output, replacing
from vllm_verify.display.text import counted, printable

_OWN_PROMPTS = "It has only prompts of our own, and the state that their answers earn."
_YOUR_PROMPTS = (
    "It holds your prompts and their answers, so read it before you send it. "
    "--own-prompts makes one without them."
)


async def run(args: argparse.Namespace, config: Config) -> int:
    # So that no slip replaces the database.
    if not args.output.lower().endswith(".zip"):
        raise CommandError(f"--output needs a name that ends in .zip: {args.output}")
    with (
        replacing(check_output(args.output, ()), is_private=True) as file,
        closing(Database(config.db, must_exist=True)) as db,
    ):
        own = args.name, args.ledger, args.own_prompts, file, Path(args.output).name
        done = await asyncio.to_thread(export, db, *own)
    manifest, review, fingerprint = done
    lines = [
        f"{manifest.provider}: {manifest.state}. {manifest.why}",
        f"Wrote {args.output}, with {counted(manifest.answers, 'answer')}.",
        f"Its fingerprint is {fingerprint}.",
        *review.why_not(manifest.state),
        _OWN_PROMPTS if args.own_prompts else _YOUR_PROMPTS,
    ]
    print("\n".join(map(printable, lines)))
    return 0
