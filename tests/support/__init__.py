# SPDX-License-Identifier: Apache-2.0
"""Servers and builders that the tests, the benchmarks and the demo share."""
