# SPDX-License-Identifier: Apache-2.0
"""Buy SmolLM2-360M from two providers, one of which runs 135M, and find out which."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from openai import OpenAI

sys.path.append(str(Path(__file__).resolve().parents[1]))

from tests.support.auditor import Auditor  # noqa: E402
from tests.support.browser import chromium  # noqa: E402
from tests.support.servers import API_KEY, LARGER_MODEL, SMALL_MODEL, serve  # noqa: E402

MOST_ANSWERS = 20
TOPICS = "tides", "bees", "chess", "bread", "comets", "jazz", "maps"


def ask(auditor: Auditor, provider: str, number: int) -> dict:
    """All that the app knows of the auditor is this base URL."""
    client = OpenAI(base_url=f"{auditor.url}/{provider}/v1", api_key=API_KEY)
    question = f"Tell me about {TOPICS[number % len(TOPICS)]}."
    client.chat.completions.create(
        model=LARGER_MODEL,
        messages=[{"role": "user", "content": question}],
        max_tokens=16,
    )
    return auditor.checked(provider, number)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot", type=Path, help="Save a picture of the page.")
    args = parser.parse_args()

    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        print("==> Starting two providers (about a minute)", flush=True)
        models = LARGER_MODEL, SMALL_MODEL
        servers = (serve("--served-model-name", LARGER_MODEL, model=m) for m in models)
        honest, cheat = pool.map(stack.enter_context, servers)
        auditor = stack.enter_context(
            Auditor(
                Path(stack.enter_context(tempfile.TemporaryDirectory())),
                *("serve", "--sample-rate", "1"),
                *("--provider", f"steady={honest.url}/v1"),
                *("--provider", f"bargain={cheat.url}/v1"),
                # To save memory. In earnest, a validator is a server of your own.
                *("--validator", honest.url),
                env={"VLLM_API_KEY": API_KEY},
            )
        )
        for number in range(1, MOST_ANSWERS + 1):
            states = {
                n: ask(auditor, n, number)["state"] for n in ("steady", "bargain")
            }
            shown = ", ".join(f"{name}: {state}" for name, state in states.items())
            print(f"After answer {number}: {shown}", flush=True)
            if "fraud" in states.values():
                break
        print(f"\nThe page: {auditor.url}/", flush=True)
        if args.screenshot:
            with chromium() as browser:
                page = browser.new_page(viewport={"width": 1000, "height": 600})
                page.goto(auditor.url)
                page.screenshot(path=args.screenshot, full_page=True)
        if sys.stdin.isatty():
            input("Press Enter to stop.")
    return int(states != {"steady": "ok", "bargain": "fraud"})


if __name__ == "__main__":
    sys.exit(main())
