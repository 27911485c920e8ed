"""Open-world feasibility, as in CompCos and CSP: drop unseen pairs whose words resemble no seen pair's."""

from typing import NamedTuple

import numpy as np

from czsl_rt.scoring.protocol import curve_metrics
from czsl_rt.scoring.shortlist import Query, Shortlist, merge, shortlist

THRESHOLDS = 50


class Search(NamedTuple):
    thresholds: np.ndarray
    aucs: np.ndarray

    @property
    def best(self) -> float:
        return float(self.thresholds[self.aucs.argmax()])


def feasibility(attr_vectors: np.ndarray, obj_vectors: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """seen: [attrs, objs], bool. Returns float32 [attrs × objs], 0 at seen pairs."""
    both = (_nearest_partner(obj_vectors, seen) + _nearest_partner(attr_vectors, seen.T).T) / 2
    return np.where(seen, 0, both).astype(np.float32).ravel()


def _nearest_partner(vectors: np.ndarray, seen: np.ndarray) -> np.ndarray:
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    similar = unit @ unit.T
    return np.stack([similar[partners].max(axis=0, initial=-1) for partners in seen])


def feasible(values: np.ndarray, seen: np.ndarray, threshold: float) -> np.ndarray:
    return seen | (values >= np.float32(threshold))


def search_threshold(vectors: np.ndarray, labels: np.ndarray, query: Query, values: np.ndarray, scale: float) -> Search:
    """The AUC at each threshold. The kept sets are nested, so each pair is scored once."""
    grid = np.linspace(float(values[~query.seen].min()), float(values[~query.seen].max()), THRESHOLDS)
    level = np.where(query.seen, THRESHOLDS - 1, np.searchsorted(grid.astype(np.float32), values, "right") - 1)
    kept: list[Shortlist] = []
    aucs = np.zeros(THRESHOLDS)
    for step in reversed(range(THRESHOLDS)):
        columns = np.flatnonzero(level == step).astype(np.int32)
        if len(columns):
            part = shortlist(vectors, Query(query.table[columns], query.seen[columns], query.k))
            kept = [merge([*kept, part._replace(columns=np.where(part.columns < 0, -1, columns[part.columns]))])]
        aucs[step] = curve_metrics(kept[0], labels, query.seen, scale)["auc"] or 0.0
    return Search(grid, aucs)
