# SPDX-License-Identifier: Apache-2.0
"""The queue and the ledger, in SQLite or PostgreSQL. Every call here blocks."""
