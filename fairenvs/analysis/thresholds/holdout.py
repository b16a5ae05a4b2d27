"""The performance of fitted threshold rules on new users, estimated by repeated half-sampling.

Each split refits the rules on a random half of the users, and scores them on both halves. The held-out score minus the
training score is a draw of the generalization error at half the sample size. It has four times the variance of the
error of a rule fitted on all users: both halves are noisy, and each has half the users. Half of it is therefore added
to the in-sample score of the saved rule.
"""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fairenvs.analysis.thresholds.audience import Audience
from fairenvs.core.arrays import Floats
from fairenvs.core.errors import InputError
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.fairness.thresholds import SearchLimitError, ThresholdRule
from fairenvs.results.schema import Estimate

PREFIX = "held_out_"
MAX_SPLITS, MIN_SPLITS, MAX_CELL_VISITS = 200, 40, 1_000_000  # the last bounds splits times bins over all groups
MAX_BINS, MIN_BINS, MAX_TOTAL_BINS = 1024, 32, 16_384  # of scores: per group, and over all groups
MIN_TRAINING_USERS = 2  # in the largest group; the solver takes smaller weights for shares
MIN_DEFINED_SHARE = 0.5  # of the splits; a figure that is defined in fewer is undefined

type RuleFitter = Callable[[Audience, Collection[str]], Mapping[str, ThresholdRule | InputError]]
type RuleScorer = Callable[[Audience, Mapping[str, ThresholdRule]], Mapping[str, RuleFigures]]


class RuleFigures(NamedTuple):
    """The figures of one rule on one audience."""

    utility_percent: float
    rates: Floats  # shape (len(CRITERIA), group_count)


def estimate_held_out_scores(
    audience: Audience, rules: Mapping[str, ThresholdRule], fit_rules: RuleFitter, score_rules: RuleScorer
) -> dict[str, dict[str, Estimate]]:
    """Estimate each rule's scores on the population that `audience` was sampled from.

    Args:
        audience: The users that `rules` were fitted on.
        rules: The fitted rules, by criterion.
        fit_rules: Fits the named rules to an audience, as `rules` were fitted.
        score_rules: Computes the figures of rules on an audience.

    Returns:
        For each rule, `held_out_utility_percent`, and for each rate `held_out_<rate>_gap` and
        `held_out_<rate>.<group>`, with 95% intervals.
    """
    binned, rng = _bin_scores(audience), np.random.default_rng(0)
    split_count = int(np.clip(MAX_CELL_VISITS // len(binned.scores), MIN_SPLITS, MAX_SPLITS))
    utility_errors = {name: np.full(split_count, np.nan) for name in rules}
    rate_errors = {name: np.full((split_count, len(CRITERIA), len(audience.names)), np.nan) for name in rules}
    names = list(rules)
    for split in range(split_count):
        training, test = _split_users(binned, rng)
        if not (training.sizes.all() and test.sizes.all()) or training.sizes.max() < MIN_TRAINING_USERS:
            continue
        outcomes = fit_rules(training, names)
        names = [name for name in names if not isinstance(outcomes[name], SearchLimitError)]  # each takes seconds
        refitted = {name: rule for name, rule in outcomes.items() if isinstance(rule, ThresholdRule)}
        in_sample, held_out = score_rules(training, refitted), score_rules(test, refitted)
        for name in refitted.keys() & rules.keys():
            utility_errors[name][split] = (held_out[name].utility_percent - in_sample[name].utility_percent) / 2
            rate_errors[name][split] = (held_out[name].rates - in_sample[name].rates) / 2
    return {
        name: _summarize_rule(name, figures, utility_errors[name], rate_errors[name], audience.names)
        for name, figures in score_rules(audience, rules).items()
    }


def _bin_scores(audience: Audience) -> Audience:
    """Merge the rows of each group into bins of adjacent scores, so that a split's cost is independent of the rows."""
    bin_count = int(np.clip(MAX_TOTAL_BINS // len(audience.names), MIN_BINS, MAX_BINS))
    parts = []
    for code, rows in enumerate(audience.iterate_group_rows()):
        scores = audience.scores[rows]
        weights = None if audience.weights is None else audience.weights[rows]
        edges = np.unique(scores)
        if len(edges) > bin_count:
            # Logistic spacing keeps single users in both tails, where rules for predictive and FOR parity often end.
            limit = np.log(len(edges))
            ranks = len(edges) / (1 + np.exp(-np.linspace(-limit, limit, bin_count)))
            edges = edges[np.unique(np.r_[0, ranks.astype(np.int64)])]
        bins = edges.searchsorted(scores, side="right") - 1
        users = np.bincount(bins, weights, len(edges)).astype(np.float64)
        outcomes = audience.outcomes[rows]
        positives = np.bincount(bins, outcomes if weights is None else outcomes * weights, len(edges))
        codes = np.full(len(edges), code)
        if audience.labels is None:
            means = np.minimum(np.divide(positives, users, out=edges.copy(), where=users > 0), 1)
            parts.append((means, codes, users, means))
        else:
            parts.append((edges, codes, positives, np.ones(len(edges))))
            parts.append((edges, codes, np.maximum(users - positives, 0), np.zeros(len(edges))))
    scores, codes, users, outcomes = (np.concatenate(column) for column in zip(*parts, strict=True))
    used = users > 0
    labels = None if audience.labels is None else outcomes[used]
    return Audience(audience.names, codes[used], scores[used], users[used], labels)


def _split_users(audience: Audience, rng: np.random.Generator) -> tuple[Audience, Audience]:
    """Assign each user, and each row's fractional remainder, to either half with probability 1/2."""
    assert audience.weights is not None
    fraction, count = np.modf(audience.weights)
    training = rng.binomial(count.astype(np.int64), 0.5) + fraction * rng.integers(2, size=len(count))
    return replace(audience, weights=training), replace(audience, weights=np.maximum(audience.weights - training, 0))


def _summarize_rule(
    name: str, figures: RuleFigures, utility_errors: Floats, rate_errors: Floats, groups: tuple[str, ...]
) -> dict[str, Estimate]:
    scores = {f"{PREFIX}utility_percent": _summarize_draws(figures.utility_percent + utility_errors[:, None])[0]}
    for index, (criterion_name, criterion) in enumerate(CRITERIA.items()):
        rates = figures.rates[index]
        draws = np.clip(rates + rate_errors[:, index], 0, 1)
        scores[PREFIX + criterion.gap] = _summarize_gap(rates, draws, is_fitted=criterion_name == name)
        for group, estimate in zip(groups, _summarize_draws(draws), strict=True):
            scores[f"{PREFIX}{criterion.rate}.{group}"] = estimate
    return scores


def _summarize_draws(draws: Floats) -> list[Estimate]:
    """Return the mean and the central 95% of each column of `draws`."""
    is_defined = np.isfinite(draws).mean(axis=0) >= MIN_DEFINED_SHARE
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all-NaN columns
        mean, (low, high) = np.nanmean(draws, axis=0), np.nanquantile(draws, [0.025, 0.975], axis=0, method="weibull")
    return [Estimate(*row) for row in np.where(is_defined, [np.clip(mean, low, high), low, high], np.nan).T.tolist()]


def _summarize_gap(rates: Floats, draws: Floats, is_fitted: bool) -> Estimate:
    """Estimate the range of the groups' rates.

    Sampling noise inflates a range, so the lower bound subtracts the inflation seen in `draws`. A rule fitted to
    equalize these rates has absorbed the noise, so its expected gap is the mean range of `draws`.
    """
    defined = draws[np.isfinite(draws).all(axis=1)]
    if len(defined) < MIN_DEFINED_SHARE * len(draws):
        return Estimate()
    gaps, in_sample = np.ptp(defined, axis=1), np.ptp(rates)
    mean = gaps.mean() if is_fitted else np.ptp(defined.mean(axis=0))
    percentile_low, one_sided_high, high = np.quantile(gaps, [0.025, 0.95, 0.975], method="weibull")
    low = 0.0 if is_fitted and in_sample < 1e-9 else max(min(2 * in_sample - high, percentile_low), 0.0)
    high = one_sided_high if is_fitted and in_sample < 1e-9 else high
    return Estimate(float(np.clip(mean, low, high)), float(low), float(high))
