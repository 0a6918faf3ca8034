# SPDX-License-Identifier: Apache-2.0
"""Builds the fork from upstream's release, patches/ and our own files.

This package runs before anything is installed, so importing it needs only Python.
A download also needs unearth.
"""
