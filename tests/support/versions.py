"""What differs at the oldest releases that fshard supports."""

import transformers
from packaging.version import Version

OLD_TRANSFORMERS = Version(transformers.__version__) < Version("5.27")

# In 5.17, the backward pass of the default experts loops over their tokens in Python.
RECORDABLE_EXPERTS = {"experts_implementation": "batched_mm"} if OLD_TRANSFORMERS else {}
