"""The guard's entry point, first on PYTHONPATH in the script and in every Python that it starts."""

import os
import sys

if __name__ == "sitecustomize":
    try:
        for _part in ("system", "libraries"):
            __import__("_firstfault_guard." + _part, fromlist=["install"]).install()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # Python would go on without the guard
    sys.path.remove(os.path.dirname(__file__))
    _ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the user's own
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _ours)
