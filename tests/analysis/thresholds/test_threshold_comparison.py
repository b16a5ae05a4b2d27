import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import fairenvs
from fairenvs import InputError
from fairenvs.analysis.thresholds.page import build_threshold_page
from fairenvs.analysis.thresholds.tables import build_cost_table
from fairenvs.cli import app
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.fairness.thresholds import RankedAudience, branch_and_bound
from fairenvs.report.html.document import write_page
from tests.fairness.thresholds.reference import Case, solve_monotone_programme

MARKUP = "<b>$x^$</b>"
PEOPLE = pd.DataFrame({"group": ["men"] * 4 + [MARKUP] * 4, "p": [0.9, 0.6, 0.2, 0.1] * 2})
TERMS = {"score": "p", "group": "group", "click_value": 1, "held_out": False}


def test_fico_rules_earn_reported_revenue(shared_directory, tmp_path):
    terms = {
        "score": "p_repay",
        "group": "group",
        "weight": "people",
        "click_value": 1,
        "alternative_value": 0.82,
        "held_out": False,
    }
    comparison = fairenvs.compare_thresholds(shared_directory / "fico.csv", **terms, out=tmp_path)
    file = pd.read_csv(shared_directory / "fico.csv")
    assert comparison["unconstrained"].scores["reward"].mean == pytest.approx(
        file["people"] @ np.maximum(file["p_repay"], 0.82)
    )
    for name, criterion in CRITERIA.items():
        shown = fairenvs.ThresholdRule.load(tmp_path / f"{name}.json").probability(file["p_repay"], file["group"])
        assert comparison[name].scores["reward"].mean == pytest.approx(
            file["people"] @ (0.82 + shown * (file["p_repay"] - 0.82))
        )
        assert comparison[name].scores[f"{criterion.rate}_gap"].mean < 1e-9


def test_fixed_impressions_prevent_leveling_down(tmp_path):
    terms = TERMS | {"alternative_value": ["0.5", f"{MARKUP}=5"], "criterion": "statistical-parity"}
    variable, fixed = (fairenvs.compare_thresholds(PEOPLE, **terms, fixed_impressions=f) for f in (False, True))
    assert variable["statistical-parity"].scores["levels_down"].mean == 1
    assert variable["statistical-parity"].scores["utility_percent"].mean == pytest.approx(100 * 22 / 22.5)
    assert fixed["statistical-parity"].scores["levels_down"].mean == 0
    assert fixed.compare().loc[0, "impressions.men"] == pytest.approx(-1)
    page = write_page(build_threshold_page(variable), tmp_path).read_text()
    assert "Leveling down" in page and "&lt;b&gt;$x^$" in page and MARKUP not in page and "limit of" not in page


def test_infeasible_rule_is_reported_and_not_saved(tmp_path):
    file = PEOPLE.assign(p=[0.9, 0.6, 0.2, 0.1, 0, 0, 0, 0])
    comparison = fairenvs.compare_thresholds(
        file, **TERMS, alternative_value=0.5, criterion="equal-opportunity", out=tmp_path
    )
    assert comparison["equal-opportunity"].infeasible == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["summary.csv", "unconstrained.json"]
    with pytest.raises(InputError, match="nothing is overwritten"):
        fairenvs.compare_thresholds(file, **TERMS, alternative_value=0.5, out=tmp_path)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"men": 0.1}, "no value for the group"),
        (["0.1", "mne=1"], "Did you mean 'men'"),
        (["men"], "GROUP=X"),
        (["1", "2"], "two values"),
        (["men=0.5,women=0.7"], "Repeat the option"),
    ],
)
def test_invalid_alternative_value_is_rejected(value, message):
    with pytest.raises(InputError, match=message):
        fairenvs.compare_thresholds(PEOPLE, **TERMS, alternative_value=value)


MONTHS = pd.to_datetime(["2024-01-01"] * 2 + ["2024-02-01"] * 2)
LABELS = {
    "floats": [0.0, 0.0, 1.0, 1.0],
    "short floats": np.array([0.1, 0.1, 0.2, 0.2], np.float32),
    "booleans": [False, False, True, True],
    "cut": pd.cut([1, 2, 8, 9], [0, 5, 10]),
    "qcut": pd.qcut([1, 2, 8, 9], 2),
    "intervals": pd.arrays.IntervalArray.from_tuples([(0, 5)] * 2 + [(5, 10)] * 2),
    "periods": MONTHS.to_period("M"),
    "periods as categories": pd.Categorical(MONTHS.to_period("M")),
    "dates": MONTHS.date,
    "times": MONTHS,
    "times with a zone": MONTHS.tz_localize("Europe/Paris"),
    "durations": MONTHS - MONTHS[0],
    "sparse": pd.arrays.SparseArray([0, 0, 1, 1]),
}
SPELLINGS = {"letter case": ["m", "M", " w", "w"], "integers": ["1", "1.0", "2.0", "2.0"]}


@pytest.mark.parametrize("kind", LABELS | SPELLINGS)
def test_rule_and_options_accept_raw_labels(kind, tmp_path):
    people = pd.DataFrame({"group": (LABELS | SPELLINGS)[kind], "p": [0.9, 0.4, 0.6, 0.1]}, index=[7] * 4)
    first, last = people["group"].iloc[0], people["group"].iloc[-1]
    prices = {"alternative_value": {first: 0.3, last: 0.5}}
    fairenvs.compare_thresholds(people, **TERMS, **prices, protected=first, criterion="unconstrained", out=tmp_path)
    rules = [fairenvs.ThresholdRule.load(tmp_path / "unconstrained.json")]
    if kind in LABELS:
        rules.append(fairenvs.fit_thresholds(people["p"], people["group"], "unconstrained", click_value=1, **prices))
    for rule in rules:
        assert rule.probability(people["p"], people["group"]).tolist() == [1, 1, 1, 0]


def test_integer_names_protected_group_of_floats(sample_log, small_market):
    log = sample_log(small_market, 5000)
    log["group"] = 1.0 * log["group"].cat.codes
    for protected, name in ((1, "1"), (0.0, "0"), ("0.0", "0")):
        market = fairenvs.market_from_log(log, group="group", item="item", click="click", protected=protected)
        assert market.protected == name


def test_cost_table_shows_selection_rate_gap():
    comparison = fairenvs.compare_thresholds(PEOPLE, **TERMS, alternative_value=["0.5", "men=0.7"])
    table = build_cost_table(comparison.results[:1])
    assert table.rows[0][table.headings.index("gap in % shown")] == "25.0"


DECISIONS = pd.DataFrame(
    {"group": list("aaaabbbb"), "p": [1, 1, 0, 0, 1, 0, 0, 0], "outcome": [1, 0, 0, 0, 1, 0, 0, 0]}
)


def test_binary_scores_require_labels():
    with pytest.raises(InputError, match="decisions, not click probabilities"):
        fairenvs.compare_thresholds(DECISIONS, **TERMS, alternative_value=0.5)
    comparison = fairenvs.compare_thresholds(DECISIONS, **TERMS, alternative_value=0.5, label="outcome")
    rates = [scores["false_positive_rate"].mean for scores in comparison["unconstrained"].groups.values()]
    assert rates == pytest.approx([1 / 3, 0])
    assert comparison["fpr-parity"].scores["false_positive_rate_gap"].mean < 1e-9


def test_compas_rules_equalize_observed_rates_optimally(shared_directory, tmp_path):
    columns = {"score": "decile_score", "group": "race", "weight": "people", "label": "two_year_recid"}
    options = {"click_value": 1, "alternative_value": 0.5, "held_out": False, "out": tmp_path}
    comparison = fairenvs.compare_thresholds(shared_directory / "compas-counts.csv", **columns, **options)
    file = pd.read_csv(shared_directory / "compas-counts.csv")
    codes, names = file["race"].factorize()
    case = Case(file["two_year_recid"].to_numpy(), codes, file["people"].to_numpy(), 1, np.full(len(names), 0.5))
    for name, criterion in CRITERIA.items():
        shown = fairenvs.ThresholdRule.load(tmp_path / f"{name}.json").probability(file["decile_score"], file["race"])
        assert np.ptp(case.compute_rates(name, shown)) < 1e-9
        if not criterion.is_mean:
            gain = solve_monotone_programme(case, file["decile_score"], name, 0)
            assert comparison[name].scores["reward"].mean == pytest.approx(case.w.sum() / 2 + gain, abs=1e-6)


def test_search_limit_fails_only_its_criterion(monkeypatch, tmp_path):
    search_rule = RankedAudience._search_rule

    def search_with_limit(audience, criterion, request):
        status, result = search_rule(audience, criterion, request)
        return branch_and_bound.LIMIT_REACHED if criterion is CRITERIA["for-parity"] else status, result

    monkeypatch.setattr(RankedAudience, "_search_rule", search_with_limit)
    PEOPLE.to_csv(tmp_path / "people.csv")
    options = "--score p --group group --click-value 1 --alternative-value 0.5 --no-report --out"
    result = CliRunner().invoke(
        app, ["thresholds", str(tmp_path / "people.csv"), *options.split(), str(tmp_path / "rules")]
    )
    assert result.exit_code == 1 and "for-parity was not solved" in result.stdout
    assert {path.stem for path in (tmp_path / "rules").glob("*.json")} == {"unconstrained", *CRITERIA} - {"for-parity"}


def test_unwritable_output_directory_is_an_input_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot create the directory"):
        fairenvs.compare_thresholds(PEOPLE, **TERMS, alternative_value=0.5, out=tmp_path / "file" / "rules")


@pytest.mark.parametrize(("group", "cut"), [(["age"], 3), (["sex", "area"], None), (["sex", "age"], {"age": 3})])
def test_saved_rule_accepts_raw_group_values(group, cut, tmp_path):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"age": rng.integers(2, 12, 600) / 10, "sex": rng.choice(["m", "f"], 600)})
    people = people.assign(area=rng.choice(["n/a", 'the "city"'], 600), p=rng.random(600) * people["age"] / 1.1)
    options = {"alternative_value": 0.2, "criterion": "statistical-parity", "cut": cut, "out": tmp_path}
    comparison = fairenvs.compare_thresholds(people, **TERMS | {"group": group}, **options)
    rule = fairenvs.ThresholdRule.load(tmp_path / "statistical-parity.json")
    rows = list(people[group].itertuples(index=False))
    for values in (people, people[group].to_dict("list"), rows, people[group].to_numpy(), people[group].squeeze()):
        impressions = rule.probability(people["p"], values).sum()
        assert impressions == pytest.approx(comparison["statistical-parity"].scores["impressions"].mean)
    assert rule.probability([1.0], rule.groups[:1]).tolist() == [1]


def test_saved_rule_rejects_unseen_combination():
    people = pd.DataFrame({"sex": list("mmff"), "area": list("xyxx"), "p": [0.2, 0.4, 0.6, 0.8]})
    comparison = fairenvs.compare_thresholds(people, **TERMS | {"group": ["sex", "area"]}, alternative_value=0.5)
    with pytest.raises(InputError, match=r"groups\[1\] is \('f', 'y'\)"):
        comparison.rules["unconstrained"].probability([0.5, 0.5], [("m", "y"), ("f", "y")])
