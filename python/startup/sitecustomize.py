"""`laggard run` puts this on PYTHONPATH, so that the hook reaches a Python that has no wheel.

Every Python that the job starts runs it, so it keeps to the syntax of the oldest.
"""

import os
import sys

OLDEST_PYTHON = (3, 8)

if os.environ.get("LAGGARD_HOOK") == "1" and sys.version_info >= OLDEST_PYTHON:
    __import__("laggard_hook").enable()

# The job keeps its own search path, and the sitecustomize that this one hides.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, this)
