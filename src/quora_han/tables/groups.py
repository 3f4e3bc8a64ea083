"""Groups of rows that must share a fold."""

import numpy as np
from scipy import sparse


def joined_groups(firsts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Two groups become one where a row of each has the same first copy."""
    _, heads, places = np.unique(groups, return_index=True, return_inverse=True)
    links = sparse.coo_matrix((np.ones(len(firsts)), (firsts, heads[places])), (len(firsts),) * 2)
    return sparse.csgraph.connected_components(links, directed=False)[1][firsts]
