# SPDX-License-Identifier: Apache-2.0
"""`make gpu-check`: everything that only a GPU can show."""
