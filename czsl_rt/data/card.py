"""What the runtime must know of a model besides its encoder and pair table."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from czsl_rt.data.images import FILTERS, Recipe
from czsl_rt.data.vocabulary import Vocabulary, World, check_world


@dataclass(frozen=True)
class Calibration:
    """probability = softmax((cosine + bias for unseen pairs) / temperature)."""

    bias: float = 0.0
    temperature: float = 0.01  # CLIP's own
    images: int = 0  # the validation images it was fitted on; none: uncalibrated


@dataclass(frozen=True)
class Card:
    method: str  # caila, drpt, csp or zero-shot
    backbone: str
    vocabulary: Vocabulary
    recipe: Recipe
    calibration: dict[World, Calibration] = field(default_factory=dict)
    made_split: dict[str, str] = field(default_factory=dict)  # see Dataset
    final_fit: bool = False  # trained on every split, so that no image of its data set can judge it

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "vocabulary": self.vocabulary.to_json(),
            "recipe": asdict(self.recipe),
            "calibration": {world: asdict(fitted) for world, fitted in self.calibration.items()},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        recipe = Recipe(**stored["recipe"])
        if recipe.filter not in FILTERS or not 0 < recipe.crop <= recipe.resize:
            raise ValueError(f"impossible image recipe {stored['recipe']}")
        parsed: dict[str, Any] = {
            "vocabulary": Vocabulary.from_json(stored["vocabulary"]),
            "recipe": recipe,
            "calibration": {check_world(world): Calibration(**fit) for world, fit in stored["calibration"].items()},
        }
        return cls(**stored | parsed)
