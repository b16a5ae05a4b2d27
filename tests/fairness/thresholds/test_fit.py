import re

import numpy as np
import pandas as pd
import pytest

from fairenvs import AdMarket, Infeasible, InputError, fit_thresholds

SCORES, GROUPS = [0.9, 0.5, 0.1, 0.6, 0.3, 0.2], list("aaabbb")


def fit_rule(scores=SCORES, groups=GROUPS, criterion="statistical-parity", **request):
    return fit_thresholds(scores, groups, criterion, **{"click_value": 1, "alternative_value": 0.35} | request)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [*SCORES[:5], 1.5]}, r"scores\[5\].*at most 1"),
        ({"scores": [*SCORES[:5], np.nan]}, r"scores\[5\].*nan"),
        ({"scores": [], "groups": []}, "non-empty"),
        ({"groups": GROUPS[:5]}, "6 scores but 5 group labels"),
        ({"groups": [*GROUPS[:5], None]}, r"groups\[5\] is missing"),
        ({"groups": [*GROUPS[:5], " "]}, r"groups\[5\] is missing"),
        ({"groups": np.array([0, 0, 0, 1, 1, np.nan])}, r"groups\[5\] is missing"),
        ({"groups": pd.Series([*GROUPS[:5], pd.NA], dtype="string")}, r"groups\[5\] is missing"),
        ({"groups": pd.cut([1, 1, 1, 7, 7, 99], [0, 5, 10])}, r"groups\[5\] is missing"),
        ({"groups": pd.PeriodIndex(["2024-01"] * 5 + [None], freq="M")}, r"groups\[5\] is missing"),
        ({"weights": [1, 1, 1, 0, 0, 0]}, "'b' is empty"),
        ({"weights": [1, 1, 1, 1, 1, -1]}, r"weights\[5\]"),
        ({"weights": [1 / 6] * 6, "criterion": "predictive-parity"}, "not as shares"),
        ({"labels": [0, 1, 0, 1, 0, 2]}, r"labels\[5\]"),
        ({"labels": [0, 1]}, "6 scores but 2 labels"),
        ({"click_value": 0}, "click_value.*above 0"),
        ({"alternative_value": {"a": 0.1}}, "no value for the group 'b'"),
        ({"impressions": 7}, "more than the 6 users"),
        ({"impressions": 2, "budget": 3}, "not both"),
        ({"tolerance": -0.1}, "tolerance"),
        ({"criterion": "equal_opportunity"}, "Did you mean 'equal-opportunity'"),
        (
            {"scores": [0, 0, 0, 0.1, 0.2, 1], "criterion": "equal-opportunity"},
            "'a' has a click rate of 0.*no true positive",
        ),
        ({"scores": [0, 0.2, 1, 1, 1, 1], "criterion": "fpr-parity"}, "'b' has a click rate of 1.*no false positive"),
        (
            {"scores": [0, 0.2, 1, 1, 1 - 1e-13, 1], "criterion": "fpr-parity"},
            "'b' has a click rate of 1 up to rounding",
        ),
        (
            {"scores": [0, 1e-320, 0, 0.1, 0.2, 1], "criterion": "equal-opportunity"},
            "'a' has a click rate of 0 up to rounding",
        ),
    ],
)
def test_invalid_input_is_rejected(change, message):
    with pytest.raises(InputError, match=message):
        fit_rule(**change)


def test_infeasible_ratio_suggests_lower_ratio():
    with pytest.raises(Infeasible, match=r"a ratio of 0\.999 .* or lower the ratio"):
        fit_rule(criterion="predictive-parity", impressions=0.5, min_ratio=0.999)


@pytest.mark.parametrize("criterion", ["predictive-parity", "for-parity"])
def test_infeasible_request_reports_feasible_range(criterion):
    with pytest.raises(Infeasible, match=criterion) as error:
        fit_rule(criterion=criterion, impressions=0.5 if criterion == "predictive-parity" else 5.5)
    low, high = map(float, re.search(r"From (\S+) to (\S+) impressions", str(error.value)).groups())
    for inside, outside in ((low + 1e-6, low - 1e-3), (high - 1e-6, high + 1e-3)):
        assert fit_rule(criterion=criterion, impressions=inside).probability(SCORES, GROUPS).sum() == pytest.approx(
            inside
        )
        with pytest.raises(Infeasible):
            fit_rule(criterion=criterion, impressions=outside)


@pytest.mark.parametrize(
    "groups",
    [
        np.array([3, 3, 3, 10, 10, 10], np.uint8),
        [3.0, 3, "3", 10, 10.0, "10"],
        pd.Series([3, 3, 3, 10, 10, 10], index=range(6, 0, -1)),
        pd.Categorical([3, 3, 3, 10, 10, 10], categories=[10, 7, 3]),
    ],
)
def test_labels_of_any_type_give_one_rule(groups):
    rule = fit_rule(groups=groups, alternative_value={3: 0.35, "10": 0.35})
    assert rule.groups == ("3", "10")
    assert rule.probability(SCORES, groups).tolist() == [1, 1, 0, 1, 1, 0]


def test_input_arrays_are_not_mutated():
    scores, weights = np.array(SCORES[::-1]), np.arange(1.0, 7)
    fit_rule(scores, weights=weights)
    assert scores.tolist() == SCORES[::-1] and weights.tolist() == [1, 2, 3, 4, 5, 6] and scores.flags.writeable


def test_ad_market_accepts_weights_and_rejects_missing_groups():
    prices = {"click_value": 1, "alternative_value": 0.1}
    weighted = AdMarket.from_audience([0.1, 0.2, 0.3], ["b", "a", "b"], weights=[2, 1, 0], **prices)
    assert weighted == AdMarket.from_audience([0.1, 0.1, 0.2], ["b", "b", "a"], **prices)
    with pytest.raises(InputError, match=r"whole numbers|integers"):
        AdMarket.from_audience([0.1, 0.2], ["a", "b"], weights=[1, 0.5], **prices)
    with pytest.raises(InputError, match=r"groups\[1\] is missing"):
        AdMarket.from_audience([0.1, 0.2], ["a", None], **prices)
