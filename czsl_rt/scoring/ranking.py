"""From shortlists to answers, at any bias."""

from typing import NamedTuple

import numpy as np

from czsl_rt.scoring.shortlist import SEEN, UNSEEN, Shortlist


class Ranking(NamedTuple):
    """Each [images, k], best first. Where fewer than k pairs compete, `columns` is padded with -1."""

    columns: np.ndarray
    scores: np.ndarray  # plain cosines
    probabilities: np.ndarray


def rank(short: Shortlist, bias: float, temperature: float) -> Ranking:
    """Raise unseen pairs by `bias` and merge the groups. A tie goes to the seen pair."""
    images, _, k = short.scores.shape
    # In float64, so that a large bias does not round close scores into ties.
    biased = (short.scores + np.array([[0.0], [bias]])).reshape(images, 2 * k)
    order = np.argsort(-biased, axis=1, kind="stable")[:, :k]
    columns, scores, biased = (
        np.take_along_axis(values.reshape(images, 2 * k), order, 1) for values in (short.columns, short.scores, biased)
    )
    total = log_total(short, bias, temperature)[:, None]
    logits = biased / temperature - np.where(np.isfinite(total), total, 0)
    return Ranking(columns, scores, np.exp(np.minimum(logits, 0)))


def log_total(short: Shortlist, bias: float, temperature: float) -> np.ndarray:
    """[images]: the logarithm of the softmax's denominator."""
    log_sum = short.log_sum.astype(np.float64)
    return np.logaddexp(log_sum[:, SEEN], log_sum[:, UNSEEN] + bias / temperature)
