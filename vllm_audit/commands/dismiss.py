# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit dismiss`: a new ledger for one provider."""

import argparse
from contextlib import closing

from vllm_audit.config.settings import Config
from vllm_audit.store.database import Database
from vllm_audit.store.dismissals import dismiss
from vllm_verify.cli.exits import CommandError
from vllm_verify.display.text import counted, printable


async def run(args: argparse.Namespace, config: Config) -> int:
    if args.ledger and not args.judge_again:
        raise CommandError("--ledger needs --judge-again.")
    with closing(Database(config.db, must_exist=True)) as db:
        closed, requeued = dismiss(
            db, config, args.name, args.note, args.judge_again, args.ledger
        )
    old = f"Ledger {closed.number}, in which it was {closed.state},"
    lines = [f"{args.name} is unchecked. {old} is kept as history."]
    if args.judge_again:
        lines.append(
            f"Queued for `serve` or `work`: {counted(requeued.answers, 'answer')}."
        )
    if requeued.unpooled:
        lines.append(
            f"Of those, {requeued.unpooled:,} will get a verdict but add no evidence, "
            "since only the worst answers of their time were kept."
        )
    print("\n".join(map(printable, lines)))
    return 0
