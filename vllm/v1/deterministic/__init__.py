# SPDX-License-Identifier: Apache-2.0
"""The engine's side of verifiable inference. See docs/design/architecture.md."""

from vllm.validation.moved import keep_old_paths

keep_old_paths()
