"""The degree of the secure aggregation graph (Bell et al. 2020), from exact tail bounds.

The clients form a ring in a uniformly random order. Each is adjacent to the `radius` clients on
either side, and shares its seeds among them and itself; `radius + 1` shares recover a seed.
Colluding and dropped clients are assumed to be independent of the order, so their number in any
set of ring positions is hypergeometric.
"""

import bisect
import math
from functools import cache

from fl_crypt.protocol.messages import get_share_threshold

MAX_FAILURE_PROBABILITY = 2.0**-40

_MIN_RADIUS = 15  # up to 31 clients, the graph is complete
_TOLERATED_FRACTION_DENOMINATOR = 5  # a fifth may collude, and a fifth may drop out


@cache
def get_radius(client_count: int) -> int:
    """Return the smallest radius whose privacy and recovery failure bounds are both at most 2^-40.

    The graph is complete if `2 * radius + 1 >= client_count`.
    """

    def is_sufficient(radius: int) -> bool:
        return max(get_failure_bounds(client_count, radius)) <= MAX_FAILURE_PROBABILITY

    sparse_radii = range(_MIN_RADIUS, client_count // 2)
    return _MIN_RADIUS + bisect.bisect_left(sparse_radii, True, key=is_sufficient)


def get_failure_bounds(client_count: int, radius: int) -> tuple[float, float]:
    """Return union bounds on the probabilities of a privacy failure and of a recovery failure.

    Privacy fails if the colluding clients hold `radius + 1` shares of an honest client's seed, or
    if the honest contributors' graph is disconnected, which exposes each component's sum. The
    second term allows for every dropout count at which the server unmasks: any minority.

    Recovery fails if, with a fifth of the clients dropped, a seed has at most `radius` holders
    left.
    """
    from scipy.stats import hypergeom  # a complete graph does not need this slow import

    degree = 2 * radius
    tolerated_count = client_count // _TOLERATED_FRACTION_DENOMINATOR
    collusion = client_count * hypergeom.sf(radius, client_count - 1, tolerated_count, degree)

    # A disconnected ring has two disjoint runs of `radius` positions without an honest contributor.
    removed_count = tolerated_count + client_count - get_share_threshold(client_count)
    both_runs_removed = hypergeom.pmf(degree, client_count, removed_count, degree)
    disconnection = math.comb(client_count, 2) * both_runs_removed

    recovery = client_count * hypergeom.sf(radius, client_count, tolerated_count, degree + 1)
    return float(collusion + disconnection), float(recovery)
