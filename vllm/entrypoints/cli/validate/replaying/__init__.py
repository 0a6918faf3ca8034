# SPDX-License-Identifier: Apache-2.0
"""Lays Stage 1 open, for `explain` and for the report of `check`."""
