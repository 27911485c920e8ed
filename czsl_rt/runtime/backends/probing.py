"""A back end proves itself on the model folder's probe images."""

import numpy as np

from czsl_rt.data.folder import Folder
from czsl_rt.errors import CzslError
from czsl_rt.runtime.backends.base import Backend

MIN_COSINE = 0.999


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of corresponding rows; -1 where either is not finite."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    with np.errstate(all="ignore"):
        values = (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    return np.nan_to_num(values, nan=-1.0)


def check_probes(backend: Backend, folder: Folder) -> float:
    """The worst cosine, with the probes as one batch and the first alone."""
    pixels, expected = folder.probes()
    worst = min(float(cosines(backend.encode(pixels[:n]), expected[:n]).min()) for n in (len(pixels), 1))
    if worst < MIN_COSINE:
        raise CzslError(
            f"its vectors for the probe images have cosine {worst:.4f} to the stored ones, below {MIN_COSINE}; "
            "try another --backend, or build with --precision fp32"
        )
    return worst
