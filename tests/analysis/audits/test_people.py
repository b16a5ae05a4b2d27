import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from scipy.stats.contingency import relative_risk

import fairenvs
from benchmarks import audit_coverage
from fairenvs import InputError
from fairenvs.analysis.audits import estimators
from fairenvs.cli.data_options import print_analysis

PEOPLE = pd.DataFrame(
    [
        ("men", 1, 0.5, 1, 300),
        ("men", 1, 0.2, 0, 100),
        ("men", 0, 0.1, 0, 600),
        ("women", 1, 0.4, 1, 100),
        ("women", 0, 0.2, 0, 900),
    ],
    columns=["sex", "shown", "p", "click", "n"],
)
ROWS = PEOPLE.loc[PEOPLE.index.repeat(PEOPLE["n"])].reset_index(drop=True)
COLUMNS = {"group": "sex", "shown": "shown", "weight": "n"}


def get_means(row, name):
    return [scores[name].mean for scores in row.groups.values()]


def create_counts(*rows):
    return pd.DataFrame(rows, columns=["sex", "shown", "n"])


def test_rates_gaps_and_settlement_score_match_direct_calculation():
    (row,) = fairenvs.audit(PEOPLE, **COLUMNS, score="p", click="click").results
    men = {name: estimate.mean for name, estimate in row.groups["men"].items()}
    assert men["selection_rate"] == pytest.approx(0.4)
    assert men["true_positive_rate"] == pytest.approx(170 / 230)
    assert men["false_positive_rate"] == pytest.approx(230 / 770)
    assert men["positive_predictive_value"] == pytest.approx(170 / 400)
    assert men["false_omission_rate"] == pytest.approx(0.1)
    assert men["ctr"] == pytest.approx(0.75)
    assert row.scores["selection_rate_gap"].mean == pytest.approx(0.3)
    assert row.scores["settlement_score"].mean == pytest.approx(0.8 - 0.5)
    rate = row.groups["women"]["selection_rate"]
    assert (rate.low, rate.high) == pytest.approx(binomtest(100, 1000).proportion_ci(method="wilson"), abs=1e-3)


def test_weight_equals_repeated_rows():
    expected = fairenvs.audit(ROWS, group="sex", shown="shown", score="p").summary()
    pd.testing.assert_frame_equal(
        fairenvs.audit(PEOPLE, **COLUMNS, score="p").summary().drop(columns="notes"), expected
    )


def test_fractional_weights_are_accepted():
    counts = create_counts(("a", 1, 0.9), ("a", 0, 0.3), ("b", 1, 0.1), ("b", 0, 0.7))
    (row,) = fairenvs.audit(counts, **COLUMNS).results
    assert get_means(row, "selection_rate") == pytest.approx([0.75, 0.125])
    assert row.scores["settlement_score"].mean == pytest.approx(0.3)


def sample_survey(row_count=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"sex": rng.choice(["a", "b"], row_count), "p": rng.random(row_count)})
    weights = rng.lognormal(12, 0.6, row_count).round()
    return frame.assign(shown=rng.random(row_count) < frame["p"], n=weights, person=frame.index)


def test_survey_weights_give_linearized_intervals_by_row(capsys):
    frame = sample_survey()
    audit = fairenvs.audit(frame, group="sex", shown="shown", survey_weight="n")
    rate, rows = audit["logged"].groups["a"]["selection_rate"], frame[frame["sex"] == "a"]
    mean = np.average(rows["shown"], weights=rows["n"])
    standard_error = np.linalg.norm(rows["n"] * (rows["shown"] - mean)) / rows["n"].sum()
    assert rate.mean == pytest.approx(mean)
    assert rate.high - rate.low == pytest.approx(2 * 1.96 * standard_error, rel=0.02)
    assert audit["logged"].diagnostics["weights"] == "survey weights" and "as survey weights" in audit.notes[0]
    counted = fairenvs.audit(frame, **COLUMNS)
    assert counted["logged"].groups["a"]["selection_rate"].high - mean < 0.001
    assert counted["logged"].diagnostics["weights"] == "head counts" and "`survey_weight`" in counted.notes[0]
    print_analysis(counted, json=False)
    assert "with head counts" in capsys.readouterr().out


def test_survey_and_fractional_weights_equal_one_cluster_per_row():
    frame, options = sample_survey(), {"group": "sex", "shown": "shown", "score": "p"}
    expected = fairenvs.audit(frame, **options, weight="n", id="person").summary().filter(regex="rate|value|score")
    for audit in (
        fairenvs.audit(frame, **options, survey_weight="n"),
        fairenvs.audit(frame.assign(n=frame["n"] / frame["n"].sum()), **options, weight="n"),
    ):
        pd.testing.assert_frame_equal(audit.summary()[expected.columns], expected, atol=3e-3)
        assert audit.summary()["true_positive_rate_low.a"][0] == pytest.approx(expected["true_positive_rate_low.a"][0])


def test_weights_with_fractions_are_summed(tmp_path, capsys):
    (tmp_path / "people.csv").write_text("sex,shown,n\na,1,11.250\na,0,10.125\nb,1,4.500\nb,0,8.000\n")
    print_analysis(fairenvs.audit(tmp_path / "people.csv", **COLUMNS), json=False)
    assert "33.875 people, of whom 15.75 were selected" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("click", ["credit=1", "credit!=2", "credit<2"])
@pytest.mark.parametrize("shown", ["shown", "shown>0"])
def test_click_takes_a_comparison(click, shown):
    frame, options = PEOPLE.assign(credit=2 - PEOPLE["click"]), COLUMNS | {"shown": shown, "click": click}
    assert get_means(fairenvs.audit(frame, **options, clicks_for_all=True)["logged"], "ctr") == [0.75, 1]
    frame["credit"] = frame["credit"].where(frame["shown"] == 1)
    assert get_means(fairenvs.audit(frame, **options)["logged"], "ctr") == [0.75, 1]


def test_audit_of_decisions_says_selected(tmp_path, capsys):
    print_analysis(fairenvs.audit(PEOPLE, **COLUMNS | {"shown": "p>=0.4"}, out=tmp_path), json=False)
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text("utf-8")):
        assert "400 were selected" in text and "shown" not in text


def test_total_rows_are_no_group():
    totals = create_counts(("Total", 1, 500), ("Total", 0, 1500))
    audit = fairenvs.audit(pd.concat([PEOPLE, totals]), **COLUMNS)
    assert audit["logged"].scores["settlement_score"].mean == pytest.approx(0.3)
    assert "'Total'" in audit.notes[0]


def test_grand_total_with_summed_decision_column_is_excluded():
    frame = pd.concat([PEOPLE, create_counts(("", 3, 2000))])
    assert fairenvs.audit(frame, **COLUMNS | {"shown": "shown>=1"})["logged"].scores["people"].mean == 2000


def test_total_in_decision_column_is_no_negative_decision():
    counts = create_counts(("a", "High", 30), ("a", "Low", 70), ("b", "High", 10), ("b", "Low", 90))
    totals = create_counts(("a", "Total", 100), ("b", "Total", 100))
    (row,) = fairenvs.audit(pd.concat([counts, totals]), **COLUMNS | {"shown": "shown=High"}).results
    assert get_means(row, "selection_rate") == pytest.approx([0.3, 0.1])


def test_rates_without_data_are_undefined_or_absent():
    (row,) = fairenvs.audit(PEOPLE.assign(shown=0), group="sex", shown="shown", score="p").results
    assert math.isnan(row.groups["men"]["positive_predictive_value"].mean)
    assert math.isnan(row.groups["women"]["selection_rate_ratio"].mean)
    for frame in (PEOPLE, PEOPLE.assign(click=PEOPLE["click"].where(PEOPLE["shown"] == 1))):
        for shown in ("shown", "shown>0.5"):
            audit = fairenvs.audit(frame, group="sex", shown=shown, click="click")
            assert get_means(audit["logged"], "ctr") == [0.5, 1]
            assert "true_positive_rate" not in audit["logged"].groups["men"]
            assert "`score`" in audit.notes[0]


def test_click_without_impression_requires_clicks_for_all():
    frame = PEOPLE.assign(click=[1, 0, 0, 1, 1])
    with pytest.raises(InputError, match=r"row 5 .*'click' holds '1'.*not selected.*clicks_for_all"):
        fairenvs.audit(frame, **COLUMNS, click="click")
    with pytest.raises(InputError, match=r"row 3 .*'click' is empty"):
        fairenvs.audit(frame.assign(click=[1, 0, None, 1, 1]), **COLUMNS, click="click", clicks_for_all=True)


def test_observed_outcomes_take_precedence_over_scores():
    audit = fairenvs.audit(PEOPLE, **COLUMNS, score="p", click="click", clicks_for_all=True)
    assert get_means(audit["logged"], "false_positive_rate") == pytest.approx([1 / 7, 0])
    assert "`score` is not used" in audit.notes[0]


@pytest.mark.parametrize(("shown", "who"), [([0] * 5, "nobody"), ([1] * 5, "everyone"), ([1, 1, 0, 1, 1], "everyone")])
def test_settlement_score_is_undefined_if_everyone_or_nobody_was_shown(shown, who, capsys):
    audit = fairenvs.audit(PEOPLE.assign(shown=shown, n=[300, 100, 0, 100, 900]), **COLUMNS)
    assert math.isnan(audit["logged"].scores["settlement_score"].mean)
    assert audit.notes[0].startswith(who.capitalize())
    print_analysis(audit, json=False)
    assert f"undefined, as {who}" in capsys.readouterr().out


def test_pooled_ads_get_no_verdict_and_are_split_by_ad(capsys):
    counts = create_counts(("a", 1, 200), ("a", 0, 4800), ("b", 1, 800), ("b", 0, 4200))
    frame = pd.concat([counts.assign(ad="x"), counts.assign(ad="y", sex=list("bbaa"))])
    pooled = fairenvs.audit(frame, **COLUMNS)
    print_analysis(pooled, json=False)
    output = capsys.readouterr().out
    assert "limit" not in output + pooled.to_json() and "These shares count people" in output
    by_ad = fairenvs.audit(pd.concat([frame, counts[:2].assign(ad="one group")]), **COLUMNS, ad="ad")
    scores = {row.setting["ad"]: row.scores["settlement_score"].mean for row in by_ad.results}
    assert scores == pytest.approx({"x": 0.3, "y": 0.3, "one group": math.nan}, nan_ok=True)
    print_analysis(by_ad, json=False)
    assert "30.0" in capsys.readouterr().out


def test_small_rates_do_not_print_as_zero(capsys):
    counts = create_counts(("a", 1, 30), ("a", 0, 999_970), ("b", 1, 600), ("b", 0, 999_400))
    print_analysis(fairenvs.audit(counts, **COLUMNS), json=False)
    output = capsys.readouterr().out
    assert "0.0030" in output and "0.0600" in output


def test_rate_ratio_matches_scipy_and_small_group_is_inconclusive(capsys):
    frame = pd.concat([PEOPLE, create_counts(("other", 1, 1), ("other", 0, 5))])
    audit = fairenvs.audit(frame, **COLUMNS, reference="MEN")
    ratio, expected = audit["logged"].groups["women"]["selection_rate_ratio"], relative_risk(100, 1000, 400, 1000)
    assert ratio.mean == pytest.approx(expected.relative_risk)
    assert (ratio.low, ratio.high) == pytest.approx(tuple(expected.confidence_interval()), rel=0.01)
    print_analysis(audit, json=False)
    assert "below 0.8 for women (0.25); inconclusive for other" in " ".join(capsys.readouterr().out.split())


def test_excluded_group_is_left_out_with_its_size():
    frame = pd.concat([PEOPLE, create_counts(("Unknown", 1, 500))])
    audit = fairenvs.audit(frame, **COLUMNS, exclude_group="unknown")
    assert audit["logged"].scores["settlement_score"].mean == pytest.approx(0.3)
    assert "500 people, or 20%" in audit.notes[0]


@pytest.mark.parametrize("max_dense_cells", [0, 10**6])
def test_repeated_rows_with_id_give_intervals_of_single_rows(monkeypatch, max_dense_cells):
    (expected,) = fairenvs.audit(PEOPLE, **COLUMNS, score="p").results
    monkeypatch.setattr(estimators, "_MAX_DENSE_CELLS", max_dense_cells)
    repeated = pd.concat([ROWS.assign(person=ROWS.index)] * 5)
    (row,) = fairenvs.audit(repeated, group="sex", shown="shown", score="p", id="person").results
    assert row.scores["people"].mean == 2000
    for name, tolerance in (("selection_rate_gap", 1e-9), ("true_positive_rate_gap", 1e-9), ("settlement_score", 3e-3)):
        actual, single = row.scores[name], expected.scores[name]
        assert (actual.low, actual.high) == pytest.approx((single.low, single.high), abs=tolerance)


def test_inferred_groups_match_weighted_means_and_least_squares():
    rng = np.random.default_rng(0)
    probabilities, shown = rng.dirichlet([1, 1, 1], 500), rng.random(500) < 0.4
    frame = pd.DataFrame(probabilities, columns=list("abc")).assign(shown=shown)
    audit = fairenvs.audit(frame, group_probability=list("abc"), shown="shown")
    assert get_means(audit["logged"], "selection_rate") == pytest.approx(shown @ probabilities / probabilities.sum(0))
    expected = np.linalg.lstsq(probabilities, shown)[0]
    assert get_means(audit["logged"], "regression_selection_rate") == pytest.approx(expected)
    assert "understated" in audit.notes[0]
    with pytest.raises(InputError, match=r"row 1 .*sum to 1"):
        fairenvs.audit(frame, group_probability=["a", "b"], shown="shown")


@pytest.mark.parametrize("repeat_count", [1, 3])
def test_regression_interval_of_known_groups_is_wilsons(repeat_count):
    frame = pd.DataFrame({"a": [1] * 20 + [0] * 10, "shown": [1] * 23 + [0] * 7}).eval("b = 1 - a").reset_index()
    audit = fairenvs.audit(pd.concat([frame] * repeat_count), group_probability=["a", "b"], shown="shown", id="index")
    rate = audit["logged"].groups["b"]["regression_selection_rate"]
    assert (rate.low, rate.high) == pytest.approx(binomtest(3, 10).proportion_ci(method="wilson"))
    rate = audit["logged"].groups["a"]["regression_selection_rate"]
    assert (rate.low, rate.high) == pytest.approx(binomtest(20, 20).proportion_ci(method="wilson"))


def test_regression_covers_small_inferred_groups_or_is_undefined():
    shares = audit_coverage.measure_coverage(partial(audit_coverage.simulate_bisg, copies=1, rates=0.9), 20)
    assert "pr_aian by regression" not in shares
    assert "pr_hispanic by regression" in shares and min(shares.values()) >= 0.85  # of only 20 files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"survey_weight": "n"}, "not both"),
        ({"clicks_for_all": True}, "needs `click`"),
        ({"reference": "man"}, "Did you mean 'men'"),
        ({"impressions": "n"}, "either `shown`"),
        ({"reach": "n"}, "`reach` applies only"),
        ({"group": None}, "either `group`"),
        ({"exclude_group": "men"}, "two or more groups"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        fairenvs.audit(PEOPLE, **COLUMNS | options)


def test_compas_false_positive_rates_match_propublica(shared_directory):
    options = {"shown": "decile_score>=5", "click": "two_year_recid", "clicks_for_all": True, "weight": "people"}
    groups = fairenvs.audit(shared_directory / "compas-counts.csv", group="race", **options)["logged"].groups
    rates = [groups[name]["false_positive_rate"].mean for name in ("African-American", "Caucasian")]
    assert rates == pytest.approx([0.4485, 0.2345], abs=5e-5)


def test_report_opens_with_selection_rates_and_names_flags(tmp_path):
    counts = pd.DataFrame({"g": list("aabb"), "shown": [1, 0, 1, 0], "n": [10, 90, 30, 70]})
    fairenvs.audit(counts, group="g", shown="shown", weight="n", out=tmp_path)
    html = (tmp_path / "report.html").read_text("utf-8")
    assert html.index('alt="Selection rates"') < html.index("<table>") and "as --survey-weight" in html
