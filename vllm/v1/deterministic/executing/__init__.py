# SPDX-License-Identifier: Apache-2.0
"""The executor's side: admits a request, and draws its tokens by the contract."""
