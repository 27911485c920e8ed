"""The accuracy gate that every int8 or compact build must pass."""

import logging
from typing import Any

from czsl_rt.errors import CzslError

log = logging.getLogger(__name__)


def enforce(figures: dict[str, Any], max_auc_loss: float, min_agreement: float, advice: str) -> None:
    """`max_auc_loss` is in points. Where there is no AUC, top-1 agreement decides."""
    summary = (
        f"on {figures['images']:,} held-out images: cosine {figures['mean_cosine']:.4f} to the exact model, "
        f"same first answer {figures['top1_agreement']:.1%}"
    )
    if figures["auc"] is None:
        failure = f"less than the {min_agreement:.0%} of --min-agreement" * (figures["top1_agreement"] < min_agreement)
    else:
        summary += f", AUC {100 * figures['auc']:.2f} against {100 * figures['reference_auc']:.2f}"
        failure = f"more lost than the {max_auc_loss:g} of --max-auc-loss" * (
            100 * (figures["reference_auc"] - figures["auc"]) > max_auc_loss
        )
    if failure:
        raise CzslError(
            f"no model was written; {summary}, {failure}; try {advice}, or accept the loss with that option"
        )
    log.info("%s", summary)
