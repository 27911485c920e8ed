"""ONNX Runtime, on the CPU or through its CUDA provider."""

from pathlib import Path

import numpy as np
import onnxruntime as ort

from czsl_rt.data.folder import Folder, graph_name
from czsl_rt.data.images import Recipe
from czsl_rt.errors import CzslError
from czsl_rt.runtime.backends.base import Backend, gpu_batch
from czsl_rt.runtime.backends.probing import check_probes


class OnnxBackend(Backend):
    def __init__(self, graph: Path, recipe: Recipe, threads: int | None = None, gpu: int | None = None) -> None:
        super().__init__(recipe, threads)
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = self.threads
        if gpu is None:
            self.name = "onnxruntime"
            self._session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
            return
        self.name, self.lanes, self.batch_size = "onnxruntime-cuda", 2, gpu_batch()
        ort.preload_dlls()
        self._session = ort.InferenceSession(graph, options, [("CUDAExecutionProvider", {"device_id": gpu})])
        self._session.disable_fallback()
        if "CUDAExecutionProvider" not in self._session.get_providers():  # it only logs this, and runs on the CPU
            raise CzslError('its CUDA provider did not load; check the driver, and: pip install "czsl-rt[gpu]"')

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        vectors: np.ndarray = self._session.run(None, {"pixels": pixels})[0]
        return vectors


def start(folder: Folder, threads: int | None, gpu: int | None) -> Backend:
    backend = OnnxBackend(folder.path / graph_name(folder.precision(gpu is not None)), folder.card.recipe, threads, gpu)
    if gpu is not None:
        check_probes(backend, folder)
    return backend
