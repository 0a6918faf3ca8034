# SPDX-License-Identifier: Apache-2.0
"""Checks of an executor's answer. See docs/design/architecture.md for the layers."""
