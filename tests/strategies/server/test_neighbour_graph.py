"""The secure aggregation graph's failure bounds, recomputed in exact rational arithmetic."""

from fractions import Fraction
from math import comb, perm

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fl_crypt.config.schema import MAX_CLIENTS
from fl_crypt.protocol.messages import KeyAdvertisement, get_share_threshold
from strategies.server.neighbour_graph import get_failure_bounds, get_radius
from strategies.server.secure_aggregation import (
    SecAggSession,
    SecureAggregationError,
    SecureAggregator,
)

MAX_FAILURE_PROBABILITY = Fraction(1, 2**40)


def compute_hypergeometric_tail(population, marked_count, draw_count, min_marked):
    """Return P(at least `min_marked` of `draw_count` draws without replacement are marked)."""
    outcomes = sum(
        comb(marked_count, hits) * comb(population - marked_count, draw_count - hits)
        for hits in range(min_marked, draw_count + 1)
    )
    return Fraction(outcomes, comb(population, draw_count))


def compute_exact_bounds(client_count, degree):
    """Return the probabilities that privacy and that recovery fail, with a fifth faulty."""
    faulty_count = client_count // 5
    share_count = get_share_threshold(degree + 1)
    collusion = client_count * compute_hypergeometric_tail(
        client_count - 1, faulty_count, degree, share_count
    )
    removed_count = faulty_count + (client_count - 1) // 2
    all_removed = Fraction(perm(removed_count, degree), perm(client_count, degree))
    fatal_dropout_count = degree + 1 - share_count + 1
    recovery = client_count * compute_hypergeometric_tail(
        client_count, faulty_count, degree + 1, fatal_dropout_count
    )
    return collusion + comb(client_count, 2) * all_removed, recovery


@given(st.integers(32, MAX_CLIENTS))
@example(32)
@example(MAX_CLIENTS)
def test_get_radius_is_the_smallest_within_the_exact_bounds(client_count):
    radius = get_radius(client_count)
    expected = compute_exact_bounds(client_count, 2 * radius)

    assert max(expected) <= MAX_FAILURE_PROBABILITY
    assert (
        radius == 15
        or max(compute_exact_bounds(client_count, 2 * radius - 2)) > MAX_FAILURE_PROBABILITY
    )
    actual = get_failure_bounds(client_count, radius)
    assert actual == pytest.approx(tuple(map(float, expected)), rel=1e-6, abs=0)


@pytest.mark.slow
def test_get_radius_meets_the_exact_bounds_for_every_client_count():
    for client_count in range(32, MAX_CLIENTS + 1):
        assert (
            max(compute_exact_bounds(client_count, 2 * get_radius(client_count)))
            <= MAX_FAILURE_PROBABILITY
        )


def test_session_of_a_thousand_clients_meets_the_exact_bounds():
    holders = SecAggSession(range(1000)).share_holders
    (holder_count,) = set(map(len, holders.values()))

    assert max(compute_exact_bounds(1000, holder_count - 1)) <= MAX_FAILURE_PROBABILITY
    assert all(owner in holders[holder] for owner in holders for holder in holders[owner])


def test_session_is_complete_up_to_31_clients():
    for client_count in range(3, 32):
        holders = SecAggSession(range(client_count)).share_holders
        assert list(holders.values()) == [set(range(client_count))] * client_count


def test_validate_contributors_rejects_a_seed_with_too_few_holders_left():
    session = SecAggSession(range(100))
    advertisement = KeyAdvertisement(mask_key=bytes(32), seed_sha256=b"", shares={})
    session.advertisements = dict.fromkeys(range(100), advertisement)
    aggregator = SecureAggregator("x", {}, session, dict.fromkeys(range(100), 1))
    holders = sorted(session.share_holders[0])
    aggregator.contributors = set(range(100)) - set(holders[: get_share_threshold(len(holders))])

    with pytest.raises(SecureAggregationError, match="neighbours are left"):
        aggregator.validate_contributors()
