# SPDX-License-Identifier: Apache-2.0
"""Stands between an app and its providers, and picks answers to check."""
