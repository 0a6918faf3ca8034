# SPDX-License-Identifier: Apache-2.0
"""From scores to odds against an executor: in one answer, and over many."""
