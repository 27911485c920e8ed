"""The fused encoder under PyTorch. It also runs a checkpoint as it is."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from czsl_rt.data.card import Card
from czsl_rt.data.folder import Folder, weights_name
from czsl_rt.data.images import Recipe
from czsl_rt.data.vocabulary import World
from czsl_rt.models.checkpoint import Checkpoint, load_checkpoint
from czsl_rt.models.compute import OneDnnProducts, choose_device
from czsl_rt.models.fused import FusedEncoder, Layout
from czsl_rt.models.fusing import fuse
from czsl_rt.runtime.backends.base import Backend
from czsl_rt.runtime.backends.probing import check_probes
from czsl_rt.runtime.backends.torch_cuda import start_on_gpu


class TorchBackend(Backend):
    """Eager, wherever and in whatever precision the encoder is."""

    name = "torch"

    def __init__(self, encoder: FusedEncoder, recipe: Recipe, threads: int | None = None) -> None:
        super().__init__(recipe, threads)
        self._encoder = encoder
        self._own_threads = threads

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        if self._own_threads:
            torch.set_num_threads(self._own_threads)
        with torch.no_grad(), OneDnnProducts():
            return self._encoder(torch.tensor(pixels, device=self._encoder.positions.device)).cpu().numpy()


def load_encoder(folder: Folder, precision: str) -> FusedEncoder:
    return FusedEncoder.from_weights(Layout.from_json(folder.encoder), load_file(folder.path / weights_name(precision)))


def start(folder: Folder, threads: int | None, gpu: int | None) -> Backend:
    encoder = load_encoder(folder, folder.precision(gpu is not None))
    if gpu is None:
        return TorchBackend(encoder.float(), folder.card.recipe, threads)
    backend = start_on_gpu(encoder.to(choose_device(f"cuda:{gpu}")), folder.card.recipe, threads)
    check_probes(backend, folder)
    return backend


Parts = tuple[Card, Callable[[World], np.ndarray], Callable[[], Backend], str]


def checkpoint_parts(checkpoint: Checkpoint, threads: int | None = None) -> Parts:
    """What `Model` needs to run a model that is in memory, in fp32. Its pair tables are computed when first used."""
    model = checkpoint.model
    return (
        checkpoint.card,
        lambda world: model.pair_table(model.vocabulary.columns(world)),
        lambda: TorchBackend(fuse(model), model.recipe, threads),
        model.vector_space(),
    )


def open_checkpoint(path: Path, threads: int | None, device: str | None) -> Parts:
    checkpoint = load_checkpoint(path)
    checkpoint.model.to(choose_device(device))
    return checkpoint_parts(checkpoint, threads)
