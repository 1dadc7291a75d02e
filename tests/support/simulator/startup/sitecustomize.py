"""Python imports this as it starts, so spawned ranks get the simulator too."""

import os

from support import simulator

simulator.install(int(os.environ["SIMULATED_GPUS"]))
