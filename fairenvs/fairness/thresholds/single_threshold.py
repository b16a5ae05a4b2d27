"""The optimal group-blind rule: one threshold and one boundary probability for all groups."""

import bisect
import math
import operator
from typing import NamedTuple

import numpy as np

from fairenvs.core.arrays import Floats, Ints


class _RankedGroup(NamedTuple):
    scores: Floats  # distinct, in descending order
    users_before: Floats  # the number of users with a higher score; the last entry is the group's size


def solve_single_threshold(
    scores: Floats, knot_sums: Floats, spans: Ints, alpha: float, beta: Floats, impressions: float, is_budget: bool
) -> Floats:
    """Return the optimal rule, with the arguments and the result layout of `solve_thresholds`."""
    groups = [
        _RankedGroup(scores[start : start + count], knot_sums[2 * (2 * start + group) :: 2][: count + 1])
        for group, (start, count) in enumerate(spans.tolist())
    ]
    is_fixed = not (math.isnan(impressions) or is_budget)
    rule = _find_quantile(groups, impressions) if is_fixed else _maximize_gain(groups, alpha, beta)
    if is_budget and sum(_count_shown(group, *rule) for group in groups) > impressions:
        rule = _find_quantile(groups, _find_budget_impressions(groups, alpha, beta, impressions))
    threshold, boundary = rule
    return np.array([(threshold, 1.0, boundary, _count_shown(group, *rule)) for group in groups]).T


def _maximize_gain(groups: list[_RankedGroup], alpha: float, beta: Floats) -> tuple[float, float]:
    """Evaluate every threshold between the lowest and the highest break-even score."""
    min_break_even, max_break_even = beta.min() / alpha, beta.max() / alpha
    levels, gains = [], []
    for (scores, users), value in zip(groups, beta, strict=True):
        first, last = _count_above(scores, max_break_even), _count_above(scores, min_break_even)
        levels.append(scores[first:last])
        gains.append((alpha * scores[first:last] - value) * (users[first + 1 : last + 1] - users[first:last]))
    level, total = accumulate_by_score(levels, gains)
    if len(level) == 0 or total.max() <= 0:
        return min(max_break_even, 1.0), 0.0
    return level[total.argmax()], 1.0


def _find_budget_impressions(groups: list[_RankedGroup], alpha: float, beta: Floats, budget: float) -> float:
    levels, tied = [group.scores for group in groups], [np.diff(group.users_before) for group in groups]
    gains = [(alpha * scores - value) * users for scores, users, value in zip(levels, tied, beta, strict=True)]
    return find_best_impressions(accumulate_by_score(levels, tied)[1], accumulate_by_score(levels, gains)[1], budget)


def find_best_impressions(spent: Floats, gained: Floats, budget: float) -> float:
    """Return the impressions, at most `budget`, that maximize the gain, from the cumulative sums of both by score.

    The gain need not be concave, so the optimum may leave part of `budget` unspent.
    """
    spent, gained = np.r_[0, spent], np.r_[0, gained]
    candidates = np.minimum(spent, budget)
    return candidates[np.interp(candidates, spent, gained).argmax()]


def _find_quantile(groups: list[_RankedGroup], impressions: float) -> tuple[float, float]:
    level, total = accumulate_by_score(
        [group.scores for group in groups], [np.diff(group.users_before) for group in groups]
    )
    if impressions == 0 or impressions >= total[-1]:
        return (0.0, 1.0) if impressions else (1.0, 0.0)
    return interpolate_threshold(level, total, impressions)


def interpolate_threshold(levels: Floats, totals: Floats, impressions: float) -> tuple[float, float]:
    """Return the threshold and the boundary probability at which the cumulative `totals` reach `impressions`."""
    index = totals.searchsorted(impressions)
    before = totals[index - 1] if index else 0.0
    return levels[index], (impressions - before) / (totals[index] - before)


def _count_shown(group: _RankedGroup, threshold: float, boundary: float) -> float:
    scores, users = group
    index = _count_above(scores, threshold)
    tied = users[index + 1] - users[index] if index < len(scores) and scores[index] == threshold else 0.0
    return users[index] + boundary * tied


def _count_above(scores: Floats, threshold: float) -> int:
    return bisect.bisect_left(scores, -threshold, key=operator.neg)


def accumulate_by_score(levels: list[Floats], amounts: list[Floats]) -> tuple[Floats, Floats]:
    """Return the distinct `levels` of all groups in descending order, and the cumulative sum of `amounts` at each."""
    level = np.concatenate(levels)
    order = (-level).argsort(kind="stable")  # merges the sorted runs
    level, total = level[order], np.concatenate(amounts)[order].cumsum()
    is_last_of_tie = np.ones(len(level), np.bool_)
    is_last_of_tie[:-1] = level[1:] != level[:-1]
    return level[is_last_of_tie], total[is_last_of_tie]
