"""A pytest plugin, so that it runs before NumPy is imported.

OpenBLAS's threads spin while they wait. Beside other test processes, that made the references'
small matrix products over ten times slower.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
