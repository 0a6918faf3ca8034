# SPDX-License-Identifier: Apache-2.0
"""The fork's speed on a CPU. Each module has `run(rounds)`. Needs Linux."""
