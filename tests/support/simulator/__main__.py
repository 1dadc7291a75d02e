"""`python -m support.simulator GPUS COMMAND...` runs a command on a host with simulated GPUs."""

import os
import sys

from support import simulator

gpus, *command = sys.argv[1:]
os.execvpe(command[0], command, os.environ | simulator.environment(gpus))
