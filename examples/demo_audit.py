# SPDX-License-Identifier: Apache-2.0
"""Buy SmolLM2-360M from two stock vLLM providers, and find out which runs 4 bits."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import requests
from local_servers import API_KEY, LARGER_MODEL, NO_FLAG, running, serve
from openai import OpenAI
from quantised_copy import save_quantised

MOST_ANSWERS = 20
EXPECTED = {"steady": ("ok",), "bargain": ("suspect", "fraud")}
TOPICS = "tides", "bees", "chess", "bread", "comets", "jazz", "maps"


def ask(auditor: str, provider: str, number: int) -> None:
    """All that the app knows of the auditor is this base URL."""
    client = OpenAI(base_url=f"{auditor}/{provider}/v1", api_key=API_KEY)
    question = f"Tell me about {TOPICS[number % len(TOPICS)]}."
    client.chat.completions.create(
        model=LARGER_MODEL,
        messages=[{"role": "user", "content": question}],
        max_tokens=48,
        temperature=0.7,
    )


def once_checked(auditor: str) -> dict[str, dict]:
    while True:
        listed = requests.get(f"{auditor}/api/providers", timeout=60).json()
        if not any(provider["pending"] for provider in listed["providers"]):
            return {provider["name"]: provider for provider in listed["providers"]}
        for provider in listed["providers"]:
            if provider["waiting"]:  # The reference has failed.
                sys.exit(provider["why"])
        time.sleep(0.5)


def save_picture(url: str, path: str) -> None:
    quiet = "--disable-background-networking", "--disable-component-update"
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    picture = f"--screenshot={path}", "--window-size=1000,1000"
    subprocess.run(
        ["chromium", "--headless", *quiet, *as_root, *picture, url], check=True
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--screenshot", help="Save a picture of the page, with Chromium."
    )
    args = parser.parse_args()
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        print(f"==> Rounding a copy of {LARGER_MODEL} to 4 bits", flush=True)
        save_quantised(LARGER_MODEL, "Q4_0", folder / "copy")
        print("==> Starting two stock vLLM providers (about a minute)", flush=True)
        models = LARGER_MODEL, str(folder / "copy")
        options = "--served-model-name", LARGER_MODEL, "--kv-cache-memory-bytes", "256M"
        servers = (serve(*options, model=m, env=NO_FLAG) for m in models)
        honest, cheat = pool.map(stack.enter_context, servers)
        command = [
            *(sys.executable, "-m", "vllm_audit", "serve"),
            *("--db", f"sqlite:///{folder}/audit.db"),
            *("--provider", f"steady={honest.url}/v1"),
            *("--provider", f"bargain={cheat.url}/v1"),
            # To save memory. In earnest, the reference is a server that you trust.
            *("--reference", f"{honest.url}/v1"),
        ]
        auditor, _ = stack.enter_context(
            running(command, {"VLLM_AUDIT_REFERENCE_KEY": API_KEY}, "/")
        )
        for number in range(1, MOST_ANSWERS + 1):
            for name in "steady", "bargain":
                ask(auditor, name, number)
            states = {name: p["state"] for name, p in once_checked(auditor).items()}
            shown = ", ".join(f"{name}: {state}" for name, state in states.items())
            print(f"After answer {number}: {shown}", flush=True)
            if found := all(states[name] in EXPECTED[name] for name in EXPECTED):
                break
        for name, provider in once_checked(auditor).items():
            print(f"{name}: {provider['why']}")
        print(f"\nThe page: {auditor}/", flush=True)
        if args.screenshot:
            save_picture(auditor, args.screenshot)
        if sys.stdin.isatty():
            input("Press Enter to stop.")
    return int(not found)


if __name__ == "__main__":
    sys.exit(main())
