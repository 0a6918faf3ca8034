# SPDX-License-Identifier: Apache-2.0
"""Honest and cheating executors on real models, against Stage 2."""
