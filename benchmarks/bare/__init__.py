# SPDX-License-Identifier: Apache-2.0
"""Answers that carry no artifact, judged with no server."""
