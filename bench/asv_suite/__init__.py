"""The folder that asv imports."""

import os
import sys
from pathlib import Path

ROOT = str(Path(__file__).resolve().parents[2])
sys.path.append(ROOT)  # last, so that fastla itself is the build that asv installed

if "ASV_COMMIT" in os.environ:  # no commit uses another's compiled kernels
    os.environ["NUMBA_CACHE_DIR"] = str(Path(os.environ["ASV_ENV_DIR"], "kernels", os.environ["ASV_COMMIT"]))
