# SPDX-License-Identifier: Apache-2.0
"""What people and programs read: the page, the API and the metrics."""
