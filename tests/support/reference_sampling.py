"""The distribution that `sample` draws from, by a full sort in float64."""

import numpy as np


def probabilities(scores, *, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    """Of one row with a finite maximum."""
    scores = scores.astype(np.float64)
    order = np.argsort(-scores, kind="stable")[:top_k]
    shares = np.exp((scores[order] - scores.max()) / temperature)
    shares /= shares.sum()
    kept = shares >= min_p * shares[0]
    if top_p < 1:
        kept[1:] &= np.cumsum(shares)[:-1] < top_p
    result = np.zeros(len(scores))
    result[order[kept]] = shares[kept] / shares[kept].sum()
    return result
