# SPDX-License-Identifier: Apache-2.0
"""Checks of an executor's answer. See docs/design/architecture.md for the layers."""

from vllm.validation.moved import keep_old_paths

keep_old_paths()
