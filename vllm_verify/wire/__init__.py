# SPDX-License-Identifier: Apache-2.0
"""Reads what travels between parties: requests, answers and signatures."""
