# SPDX-License-Identifier: Apache-2.0
"""What `probe` sends, and how it reports what it finds."""
