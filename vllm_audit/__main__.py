# SPDX-License-Identifier: Apache-2.0
import sys

from vllm_audit.commands import main

sys.exit(main())
