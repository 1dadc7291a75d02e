"""Python imports this as it starts, in each process that a test runs.

A fifth of the time to import torch and transformers goes to full collections that free nothing.
"""

import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
