# SPDX-License-Identifier: Apache-2.0
"""The guide's last step, on a day of simulated replays."""

import json
import subprocess
import sys

import numpy as np

from tests.release.user_docs import page
from tests.support.gonka_fleet import Node, made_up_text, replay_alone


def test_the_sampler_is_found_and_then_convicts_a_forger(tmp_path):
    rng = np.random.default_rng(0)
    nodes = {"steady": Node(0.3), "forger": Node(0.3, follows_seed=False)}
    with (tmp_path / "day.jsonl").open("w") as day:
        for name, node in [*nodes.items()] * 3:
            replay = replay_alone(node.pair(made_up_text(rng), rng))
            print(json.dumps(replay | {"executor": name}), file=day)
    step = page("gonka").section("4. Convict, once the rules fix the draw")
    counted, checked = (
        subprocess.run(
            block.replace("vllm-audit", f"{sys.executable} -m vllm_audit"),
            shell=True,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        for block in step.blocks("bash")
    )
    assert counted.stdout.split() == ["3", '"sampler":', '"v1-cuda"']
    lines = checked.stdout.splitlines()
    rows = {line.split()[0]: line for line in lines if line}
    assert "fraud" in rows["forger"] and "fraud" not in rows["steady"]
