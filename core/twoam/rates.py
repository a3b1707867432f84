"""How much a success rate says, and whether two differ."""

import math

Z_95 = 1.959964


def interval(mean: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval. For a mean of fractions it is conservative: none varies more than a 0 or a 1 does."""
    weight = Z_95**2 / count
    middle, half = mean + weight / 2, math.sqrt(weight * mean * (1 - mean) + weight**2 / 4)
    return max(0.0, (middle - half) / (1 + weight)), min(1.0, (middle + half) / (1 + weight))


def difference_interval(first: float, first_count: int, second: float, second_count: int) -> tuple[float, float]:
    """Newcombe's 95% interval for `second - first`, of independent samples, from the two Wilson intervals."""
    first_low, first_high = interval(first, first_count)
    second_low, second_high = interval(second, second_count)
    below = math.hypot(second - second_low, first_high - first)
    above = math.hypot(second_high - second, first - first_low)
    return second - first - below, second - first + above


def in_words(successes: int, count: int) -> str:
    if not count:
        return "none marked as a success or a failure"
    low, high = interval(successes / count, count)
    return f"{successes} of {count} succeeded, {successes / count:.0%} (95% interval {100 * low:.0f}–{high:.0%})"
