# SPDX-License-Identifier: Apache-2.0
"""Shows Stage 1's steps, for `explain` and for the report of `check`."""
