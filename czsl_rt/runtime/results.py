"""What `predict` and `search` give back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, slots=True)
class Prediction:
    attr: str
    obj: str
    score: float  # the plain cosine
    probability: float  # among the candidates, with the bias
    seen: bool | None  # whether training showed this pair; None if the model knows no seen pairs


@dataclass(frozen=True, slots=True)
class Result:
    path: str | None  # None for an image in memory
    error: str | None = None
    predictions: list[Prediction] = field(default_factory=list)  # best first; empty after an error or an abstention
    share: float | None = None  # where candidates were narrowed: their probability within the whole world
    fields: Mapping[str, str] = field(default_factory=dict)  # a manifest's other columns
    vector: np.ndarray | None = field(default=None, repr=False, compare=False)
