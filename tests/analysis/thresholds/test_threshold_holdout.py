import numpy as np
import pandas as pd
import pytest

import fairenvs
from fairenvs.cli.data_options import print_analysis

TERMS = {"score": "score", "group": "group", "click_value": 1}


def sample_users(size, exponents, seed=0):
    groups = np.repeat(np.arange(len(exponents)), size)
    return pd.DataFrame(
        {"group": groups, "score": np.random.default_rng(seed).random(len(groups)) ** np.take(exponents, groups)}
    )


@pytest.mark.parametrize("size", [2000, 200_000])
def test_held_out_gap_of_statistical_parity_matches_sampling_theory(size):
    """Each group's true selection rate has the standard error of a binomial share."""
    options = {"alternative_value": 0.4, "criterion": "statistical-parity"}
    row = fairenvs.compare_thresholds(sample_users(size, [1, 2]), **TERMS, **options)["statistical-parity"]
    rate, gap = row.groups["0"]["selection_rate"].mean, row.scores["held_out_selection_rate_gap"]
    standard_error = np.sqrt(2 * rate * (1 - rate) / size)
    # 200 splits estimate the mean of a half-normal variable to within 5%.
    assert (gap.mean, gap.high) == pytest.approx(standard_error * np.array([np.sqrt(2 / np.pi), 1.96]), rel=0.2)
    assert gap.low == 0 and row.diagnostics["generalizes"]


def test_rule_that_fits_noise_is_reported(capsys):
    users = sample_users(100, [1, 1])
    users["outcome"] = np.random.default_rng(1).random(len(users)) < users["score"]
    options = {"alternative_value": 0.5, "criterion": "predictive-parity", "label": "outcome"}
    comparison = fairenvs.compare_thresholds(users, **TERMS, **options)
    scores = comparison["predictive-parity"].scores
    assert (
        scores["positive_predictive_value_gap"].mean < 1e-9
        and scores["held_out_positive_predictive_value_gap"].mean > 0.03
    )
    print_analysis(comparison, json=False)
    assert "predictive-parity does not generalize" in capsys.readouterr().out


def test_weights_give_the_same_intervals_as_rows():
    users = sample_users(500, [1, 2]).round(1)
    options = TERMS | {"alternative_value": 0.45, "criterion": "equal-opportunity"}
    by_row = fairenvs.compare_thresholds(users, **options).summary()
    by_count = fairenvs.compare_thresholds(users.value_counts().reset_index(), **options, weight="count").summary()
    columns = by_row.filter(like="held_out").columns
    assert by_count[columns].to_numpy() == pytest.approx(by_row[columns].to_numpy(), nan_ok=True)


def sample_survey(row_count=600):
    rng = np.random.default_rng(0)
    groups = rng.choice(["a", "b"], row_count)
    scores = rng.random(row_count) ** np.where(groups == "a", 1, 3)
    return pd.DataFrame({"group": groups, "score": scores, "w": rng.lognormal(12, 0.6, row_count).round()})


SURVEY_OPTIONS = {"score": "score", "group": "group", "click_value": 1, "alternative_value": 0.5}


def test_survey_weights_give_intervals_by_row():
    frame, options = sample_survey(), SURVEY_OPTIONS | {"criterion": "predictive-parity", "fixed_impressions": True}
    survey = fairenvs.compare_thresholds(frame, **options, survey_weight="w")
    rows = frame[frame["group"] == "a"]
    residuals = (rows["score"] > 0.5) - np.average(rows["score"] > 0.5, weights=rows["w"])
    expected_width = 2 * 1.96 * np.linalg.norm(rows["w"] * residuals) / rows["w"].sum()
    fractional = fairenvs.compare_thresholds(frame.assign(w=frame["w"] + 0.5), **options, weight="w")
    for comparison in (survey, fractional):
        rate = comparison["unconstrained"].groups["a"]["held_out_selection_rate"]
        assert rate.high - rate.low == pytest.approx(expected_width, rel=0.2)
        assert comparison["unconstrained"].diagnostics["weights"] == "survey weights"
        assert "as survey weights" in comparison.notes[0]
    shares = fairenvs.compare_thresholds(frame.assign(w=frame["w"] / 1e9), **options, survey_weight="w", held_out=False)
    expected = survey["predictive-parity"].scores["utility_percent"].mean
    assert shares["predictive-parity"].scores["utility_percent"].mean == pytest.approx(expected)


def test_min_ratio_is_met_and_reported(capsys):
    frame, options = sample_survey(), SURVEY_OPTIONS | {"criterion": "statistical-parity"}
    comparison = fairenvs.compare_thresholds(frame, **options, min_ratio=0.8)
    rates = frame.assign(shown=comparison.rules["statistical-parity"].probability(frame["score"], frame["group"]))
    rates = rates.groupby("group")["shown"].mean()
    row = comparison["statistical-parity"]
    assert rates["b"] / rates["a"] == pytest.approx(0.8) == row.scores["selection_rate_min_ratio"].mean
    held_out = row.scores["held_out_selection_rate_min_ratio"]
    assert 0.5 < held_out.low < 0.8 < held_out.high <= 1 and row.diagnostics["generalizes"]
    print_analysis(comparison, json=False)
    assert "must be at least 0.8" in capsys.readouterr().out
    with pytest.raises(fairenvs.InputError, match="not both"):
        fairenvs.compare_thresholds(frame, **options, min_ratio=0.8, tolerance=0.1)


@pytest.mark.parametrize(("selected_count", "is_reported"), [(5702, False), (6000, True)])
def test_leveling_down_is_reported_from_one_percent(selected_count, is_reported, capsys):
    """Group a loses all selections beyond the 5,700 of group b."""
    weights = [selected_count, 10_000 - selected_count, 5700, 4300]
    users = pd.DataFrame({"group": list("aabb"), "score": [0.51, 0.1, 0.9, 0.1], "w": weights})
    options = {"alternative_value": 0.5, "criterion": "statistical-parity", "held_out": False}
    print_analysis(fairenvs.compare_thresholds(users, **TERMS, **options, weight="w"), json=False)
    output = " ".join(capsys.readouterr().out.split())
    assert f"falls most for a under statistical-parity, from {selected_count / 100:.2f}% to 57.00%" in output
    assert ("Leveling down" in output) == is_reported


def test_leveling_down_does_not_depend_on_scale_of_survey_weights():
    users = pd.DataFrame({"group": list("aabb"), "score": [0.51, 0.1, 0.9, 0.1]})
    users = users.loc[np.repeat(users.index, [70, 30, 50, 50])].assign(w=1 / 200)
    options = {"alternative_value": 0.5, "criterion": "statistical-parity", "held_out": False}
    comparison = fairenvs.compare_thresholds(users, **TERMS, **options, survey_weight="w")
    assert comparison["statistical-parity"].scores["levels_down"].mean == 1
