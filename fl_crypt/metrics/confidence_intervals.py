"""95% confidence intervals for proportions of images that are correlated within groups (patients).

Each is Wilson's score interval at the effective sample size of Korn and Graubard (1998).
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

CONFIDENCE = 0.95
Z_SCORE = 1.959963984540054  # the standard normal quantile at (1 + CONFIDENCE) / 2


class Interval(NamedTuple):
    """A point estimate and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


class GroupSums(NamedTuple):
    """Sufficient statistics for the interval of a proportion. They identify no group.

    Attributes:
        size: The sum of the groups' sizes.
        successes: The sum of the groups' success counts.
        squared_sizes: The sum of the squared sizes.
        squared_successes: The sum of the squared success counts.
        products: The sum of each group's size times its success count.
    """

    size: int
    successes: int
    squared_sizes: int
    squared_successes: int
    products: int

    @classmethod
    def from_outcomes(cls, outcomes: np.ndarray, groups: np.ndarray) -> Self:
        """Sum the boolean `outcomes` of images by their group ids, `groups`."""
        _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        successes = np.bincount(group_indices, outcomes)
        return cls(
            size=len(outcomes),
            successes=int(successes.sum()),
            squared_sizes=int(sizes @ sizes),
            squared_successes=int(successes @ successes),
            products=int(sizes @ successes),
        )

    @classmethod
    def from_independent(cls, successes: int, size: int) -> Self:
        """Return the sums of `size` groups with one image each."""
        return cls(size, successes, size, successes, successes)

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """Return the sums over `parts`, which must share no group."""
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def effective_group_count(self) -> float:
        """The number of equal-sized groups that carry as much information (Kish)."""
        return self.size**2 / self.squared_sizes

    def is_consistent(self) -> bool:
        """Return whether the sums satisfy the inequalities that hold for any groups."""
        return (
            0 <= self.successes <= self.squared_successes <= self.products <= self.squared_sizes
            and self.size <= self.squared_sizes <= self.size**2
        )

    def compute_sample_size(self) -> float:
        """Return the effective sample size of the proportion `successes / size`."""
        proportion = self.successes / self.size
        squared_residuals = (
            self.squared_successes
            - 2 * proportion * self.products
            + proportion**2 * self.squared_sizes
        )
        variance = squared_residuals / self.size**2
        return compute_effective_sample_size(
            proportion, variance, self.effective_group_count, self.size
        )

    def compute_interval(self) -> tuple[float, float]:
        """Return the conservative bounds of the proportion `successes / size`."""
        return compute_conservative_bounds(self.successes / self.size, self.compute_sample_size())


def compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the critical value of Student's t distribution for a two-sided 95% interval."""
    from scipy.special import stdtrit  # deferred: SciPy is slow to import

    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2))


def compute_effective_sample_size(
    proportion: float, variance: float, group_count: float, image_count: int
) -> float:
    """Return how many independent images would give `proportion` this `variance`.

    Args:
        proportion: The point estimate.
        variance: The sum of the groups' squared residuals.
        group_count: The effective number of groups. It is the lower bound of the result, reached
            if the images of each group always agree.
        image_count: The upper bound of the result.
    """
    if group_count < 2 or variance <= 0 or proportion in (0, 1):
        return group_count
    # Few groups underestimate the variance, and estimate it imprecisely.
    unbiased_variance = variance * group_count / (group_count - 1)
    quantile_ratio = compute_t_quantile(image_count - 1) / compute_t_quantile(group_count - 1)
    sample_size = proportion * (1 - proportion) / unbiased_variance
    return float(np.clip(sample_size * quantile_ratio**2, group_count, image_count))


def compute_wilson_interval(proportion: float, sample_size: float) -> Interval:
    """Return Wilson's score interval of `proportion`. `sample_size` need not be an integer."""
    shrinkage = Z_SCORE**2 / sample_size
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    variance = proportion * (1 - proportion) / sample_size + shrinkage / (4 * sample_size)
    margin = Z_SCORE * math.sqrt(variance) / (1 + shrinkage)
    # At 0 and 1, rounding errors could put a bound on the wrong side of the estimate.
    low = min(proportion, center - margin)
    high = max(proportion, center + margin)
    return Interval(proportion, max(0.0, low), min(1.0, high))


def compute_conservative_bounds(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return Wilson's bounds for whole counts, with the success count rounded outwards."""
    trial_count = round(sample_size)
    success_count = round(proportion * trial_count, 9)
    low = compute_wilson_interval(math.floor(success_count) / trial_count, trial_count).low
    high = compute_wilson_interval(math.ceil(success_count) / trial_count, trial_count).high
    return low, high
