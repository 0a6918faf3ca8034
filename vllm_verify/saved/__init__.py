# SPDX-License-Identifier: Apache-2.0
"""Reads saved records, in the forms that people really save them in."""
