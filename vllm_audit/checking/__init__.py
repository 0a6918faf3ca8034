# SPDX-License-Identifier: Apache-2.0
"""Takes answers from the queue to a validator, and verdicts to the ledger."""
