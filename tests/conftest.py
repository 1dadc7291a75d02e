import gc
import os
from pathlib import Path

import pytest
import torch

from support import null_device, pool, real_gpus

collect_ignore = [] if null_device.is_active() else ["cuda"]


def pytest_configure():
    torch.set_num_threads(1)  # The other cores have tests of their own.
    paths = [Path(__file__).parent / "support" / "startup", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long"):
            item.add_marker(pytest.mark.timeout(3600))
    if not torch.cuda.is_available():
        if config.option.markexpr == "gpu":
            pytest.exit(f"torch {torch.__version__} sees no GPU, so nothing was tested.", 1)
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no GPU"))


def pytest_collection_finish():
    gc.freeze()  # Collections then skip the million objects that the imports made.


def pytest_terminal_summary(terminalreporter):
    if real_gpus.backend.cache_info().currsize:
        gpu = torch.cuda.get_device_properties(0).name
        terminalreporter.line(f"The gpu tests ran on {gpu}, over {real_gpus.backend()}.")


def pytest_sessionfinish():
    pool.stop()
