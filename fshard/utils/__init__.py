"""Helpers that know nothing of ranks."""

from fshard.utils.errors import (
    USE_LAZY,
    CannotRecordError,
    FshardError,
    FshardWarning,
    PeerError,
    PeerLostError,
    dtype_name,
    leaf,
    listing,
)
from fshard.utils.object_graph import reachable
from fshard.utils.source_info import is_user_file, user_frame, warn
from fshard.utils.tensors import as_bytes, raw
