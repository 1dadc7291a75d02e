"""Python imports this as it starts, so spawned ranks get the simulator too."""

import os

from support import simulator
from support.startup import sitecustomize  # noqa: F401 (this file hides that one from Python)

simulator.install(int(os.environ["SIMULATED_GPUS"]))
