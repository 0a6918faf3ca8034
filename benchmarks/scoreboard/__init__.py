# SPDX-License-Identifier: Apache-2.0
"""Real engines behind the gateway, beside token-difr and Gonka's checks."""
