"""Plain twins that several test files compare fast paths with."""

import numpy as np

from czsl_rt.scoring.shortlist import Shortlist


def random_scores(seed, images, pairs):
    """Coarse scores, so that ties are common; groups that may be empty; and a mask of any of the three kinds."""
    rng = np.random.default_rng(seed)
    scores = (rng.integers(-16, 17, (images, pairs)) / 16).astype(np.float32)
    seen = rng.random(pairs) < rng.choice([0, 0.3, 0.3, 1])
    return scores, seen, [None, rng.random(pairs) < 0.7, rng.random((images, pairs)) < 0.4][rng.integers(3)]


def plain_shortlist(scores, seen, allowed, k, temperature):
    allowed = np.broadcast_to(True if allowed is None else allowed, scores.shape)
    best, columns = np.full((len(scores), 2, k), -np.inf, np.float32), np.full((len(scores), 2, k), -1)
    log_sum = np.zeros((len(scores), 2))
    for image, row in enumerate(scores):
        for group, members in enumerate((seen, ~seen)):
            candidates = np.flatnonzero(members & allowed[image])
            top = candidates[np.argsort(-row[candidates], kind="stable")[:k]]
            best[image, group, : len(top)], columns[image, group, : len(top)] = row[top], top
            log_sum[image, group] = np.logaddexp.reduce(row[candidates].astype(float) / temperature, initial=-np.inf)
    return Shortlist(best, columns, log_sum)
