"""What all tests share: the cluster's fixtures, and the state of the process that runs them."""

import gc
import os
import signal

pytest_plugins = ["tests.cluster.fixtures"]


def pytest_configure():
    # A shell ignores SIGINT in a job that it starts with `&`, and the tests' commands would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Reports wrap at this width. readline sets it behind Python's back, and workers inherit it.
    os.environ.pop("COLUMNS", None)
    os.unsetenv("COLUMNS")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all the tests again
