"""`python -m support.null_device COMMAND...` runs a command on the null device."""

import os
import sys

from support import null_device

os.execvpe(sys.argv[1], sys.argv[1:], os.environ | null_device.environment())
