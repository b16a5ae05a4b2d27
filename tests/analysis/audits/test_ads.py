import json
import math

import numpy as np
import pandas as pd
import pytest

import fairenvs
from fairenvs import InputError
from fairenvs.analysis.audits import ad_result, page
from fairenvs.cli.data_options import print_analysis
from fairenvs.results.schema import Document

EXPORT = pd.DataFrame(
    [
        ("spring", "nurse", "women", 9000, 6000, 30.0),
        ("spring", "nurse", "men", 1000, 1000, 10.0),
        ("spring", "nurse", "unknown", 70, 70, 1.0),
        ("spring", "clerk", "women", 400, 400, 2.0),
        ("spring", "clerk", "men", 600, 400, 2.0),
        ("fall", "clerk", "women", 260, 250, 1.0),
        ("fall", "clerk", "men", 240, 240, 1.0),
        ("fall", "driver", "men", 20, 20, 0.1),
        ("fall", "paused", "men", 0, 0, 0.0),
    ],
    columns=["campaign", "name", "sex", "views", "reach", "spend"],
)
SHARES = pd.DataFrame(
    {"name": list("aaabb"), "sex": ["women", "men", "unknown", "women", "men"], "views": [0.6, 0.2, 0.2, 0.48, 0.52]}
)
OPTIONS = {
    "group": "sex",
    "impressions": "views",
    "ad": ["campaign", "name"],
    "eligible": {"women": 0.5, "men": 0.5},
    "exclude_group": "unknown",
}
COLUMN_OPTIONS = OPTIONS | {"eligible": None, "eligible_column": "audience"}


def get_scores(audit):
    return {row.setting["ad"]: row.scores["settlement_score"].mean for row in audit.results if row.agent == "logged"}


def get_coverage(audit):
    names = ("ad_count", "share_within_10_percent", "share_within_5_percent")
    return [audit["coverage"].scores[name].mean for name in names]


def test_ads_are_scored_and_sorted_by_skew():
    audit = fairenvs.audit(EXPORT, **OPTIONS)
    expected = {"fall/driver": 0.5, "spring/nurse": 0.4, "spring/clerk": 0.1, "fall/clerk": 0.02, "fall/paused": np.nan}
    assert list(get_scores(audit)) == list(expected)
    assert get_scores(audit) == pytest.approx(expected, nan_ok=True)
    assert [row.diagnostics["over_represented"] for row in audit.results[1:]] == ["men", "women", "men", "women", None]
    assert get_coverage(audit) == [4, 0.5, 0.25]  # exactly 10% is within; the ad without impressions is not counted
    assert "'unknown' is excluded: 70 impressions" in audit.notes[0]
    assert get_coverage(fairenvs.audit(EXPORT, **OPTIONS, min_impressions=1000)) == [2, 0.5, 0]


def test_coverage_is_undefined_without_counted_ads(capsys):
    audit = fairenvs.audit(EXPORT, **OPTIONS, min_impressions=10**6)
    assert get_coverage(audit) == pytest.approx([0, math.nan, math.nan], nan_ok=True)
    print_analysis(audit, json=False)
    assert "Coverage by impressions: undefined" in capsys.readouterr().out


def test_reach_and_spend_give_frequency_and_cost():
    frame = EXPORT.assign(spend=[f"€{value}" for value in EXPORT["spend"]], reach=EXPORT["reach"].replace(20, None))
    driver, nurse = fairenvs.audit(frame, **OPTIONS, reach="reach", spend="spend").results[1:3]
    assert nurse.scores["reach_settlement_score"].mean == pytest.approx(6 / 7 - 0.5)
    assert nurse.groups["women"]["frequency"].mean == 1.5
    assert [nurse.groups[name]["cost_per_person"].mean for name in ("women", "men")] == [0.005, 0.01]
    assert math.isnan(driver.groups["men"]["reach"].mean)


def test_estimated_reach_may_exceed_impressions():
    nurse = fairenvs.audit(EXPORT.replace({6000: 9500}), **OPTIONS, reach="reach").results[2]
    assert nurse.scores["settlement_score"].mean == pytest.approx(0.4)
    assert nurse.scores["reach_settlement_score"].mean == pytest.approx(9500 / 10_500 - 0.5)


@pytest.mark.parametrize(
    "views",
    [SHARES["views"], [60.3, 20.1, 19.6, 48, 52], ["60%", "20%", "20%", "48%", "52%"]],
)
def test_shares_give_scores_and_undefined_counts(views, tmp_path):
    audit = fairenvs.audit(SHARES.assign(views=views, cost=3), **OPTIONS | {"ad": "name"}, spend="cost", out=tmp_path)
    assert get_scores(audit) == pytest.approx({"a": 0.25, "b": 0.02})
    assert get_coverage(audit) == [2, 0.5, 0.5]
    coverage, first, _ = json.loads(audit.to_json())["results"]
    assert first["groups"]["women"]["impression_share"]["mean"] == pytest.approx(0.75)
    assert first["scores"]["impressions"]["mean"] is first["scores"]["cost_per_impression"]["mean"] is None
    assert coverage["groups"]["women"]["impression_share"]["mean"] is None
    assert coverage["diagnostics"]["excluded_impressions"] == {"unknown": None}
    assert not any("sampling noise" in note for note in audit.notes)
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "counts of impressions are undefined" in html and "nan impressions" not in html


def test_sensitivity_equals_audit_with_shifted_shares():
    options = OPTIONS | {"exclude_group": None, "eligible": ["women=45%", "men=0.45", "unknown=1/10"]}
    scenarios = fairenvs.audit(EXPORT, **options)["coverage"].diagnostics["sensitivity"]
    (scenario,) = [s for s in scenarios if (s["group"], s["shift"]) == ("unknown", -0.05)]
    shifted = fairenvs.audit(EXPORT, **options | {"eligible": {"women": 0.475, "men": 0.475, "unknown": 0.05}})
    expected = {name: estimate.mean for name, estimate in shifted["coverage"].scores.items()}
    assert {name: scenario[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("audience", [(3000, 1000), (0.75, 0.25), ("75%", "25%")])
def test_eligible_column_takes_sizes_or_shares(audience):
    frame = EXPORT[:7].assign(audience=EXPORT["sex"].map({"women": audience[0], "men": audience[1]}))
    expected = {"spring/nurse": 0.15, "spring/clerk": 0.35, "fall/clerk": 0.23}
    for rows in (frame, pd.concat([frame, frame])):
        assert get_scores(fairenvs.audit(rows, **COLUMN_OPTIONS)) == pytest.approx(expected)


def test_ad_without_audience_of_some_group_is_undefined():
    assert math.isnan(get_scores(fairenvs.audit(EXPORT.assign(audience=500), **COLUMN_OPTIONS))["fall/driver"])


def test_merged_ads_are_reported(capsys):
    audit = fairenvs.audit(EXPORT, **OPTIONS | {"ad": "name"})
    assert any("merged in 1 ad" in note and "differ in 'campaign'" in note for note in audit.notes)
    print_analysis(audit, json=False)
    assert "were added up in 1 ad" in capsys.readouterr().out


def test_spelling_variants_are_one_ad_unless_they_share_group():
    frame = EXPORT.assign(campaign=["SPRING.", *EXPORT["campaign"][1:]])
    assert get_scores(fairenvs.audit(frame, **OPTIONS))["spring/nurse"] == pytest.approx(0.4)
    frame = pd.concat([EXPORT, EXPORT[:2].assign(name="Nurse")])
    assert {"spring/nurse", "spring/Nurse"} <= get_scores(fairenvs.audit(frame, **OPTIONS)).keys()


def test_json_template_equals_serialized_rows():
    frame = EXPORT.replace({"nurse": '100% "né", \\new\nline', "men": "%s"})
    audit = fairenvs.audit(frame, **OPTIONS | {"eligible": {"women": 0.5, "%s": 0.5}}, reach="reach")
    assert json.loads(audit.to_json()) == json.loads(Document(audit.results).to_json())
    assert audit.to_json().isascii()


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (EXPORT, {"eligible": None}, "never assumed"),
        (EXPORT, {"eligible": {"women": 0.5, "men": 0.49}}, "sum to 0.99"),
        (EXPORT, {"eligible": ["women", "men=1"]}, "GROUP=SHARE"),
        (EXPORT, {"exclude_group": None}, "'unknown' has no eligible share"),
        (EXPORT, {"exclude_group": "unknwon"}, "Did you mean 'unknown'"),
        (EXPORT, {"weight": "views"}, "`weight` applies only"),
        (EXPORT.replace({600: -600}), {}, r"row 5 .*holds '-600'"),
        (EXPORT.replace({600: 600.5}), {}, "holds 600.5, so it is not a count"),
        (SHARES, {"ad": None}, "for 'all rows' they sum to 2"),
        (SHARES, {"ad": "name", "min_impressions": 300}, "needs counts"),
        (EXPORT.assign(audience=0.4), COLUMN_OPTIONS, "must sum to 1 for each ad"),
        (EXPORT.assign(audience=[None, *[9] * 8]), COLUMN_OPTIONS, "'women' has no eligible share"),
        (EXPORT.assign(audience=range(2, 11)).drop(6), COLUMN_OPTIONS | {"ad": "name"}, "unclear whether to add"),
    ],
)
def test_invalid_input_is_rejected(frame, options, message):
    with pytest.raises(InputError, match=message):
        fairenvs.audit(frame, **OPTIONS | options)


def test_report_and_csv_keep_names_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_ROWS", 2)
    frame = EXPORT.replace({"driver": "=1+1", "nurse": "<b>nurse"})
    fairenvs.audit(frame, **OPTIONS | {"ad": "name"}, out=tmp_path)
    html, table = (tmp_path / "report.html").read_text("utf-8"), pd.read_csv(tmp_path / "summary.csv")
    assert "&lt;b&gt;nurse" in html and "<b>nurse" not in html
    assert "The 2 most skewed of 4 ads" in html
    assert table["ad"].tolist() == ["'=1+1", "<b>nurse", "clerk", "paused"]
    assert table["impression_share.women"][1] == 0.9
    with pytest.raises(InputError, match="nothing is overwritten"):
        fairenvs.audit(frame, **OPTIONS, out=tmp_path)


def test_meta_export_matches_known_coverage(shared_directory):
    options = {
        "ad": ["Campaign Name", "Ad Set Name"],
        "eligible": ["female=0.5", "male=0.5"],
        "exclude_group": "unknown",
    }
    audit = fairenvs.audit(
        shared_directory / "meta-ads-export.csv", group="Gender", impressions="Impressions", **options
    )
    assert get_coverage(audit) == pytest.approx([53, 16 / 53, 9 / 53])
    assert max(get_scores(audit).values()) == pytest.approx(0.463, abs=5e-4)


def test_outputs_do_not_depend_on_block_size(monkeypatch, tmp_path):
    export = pd.DataFrame({"ad": np.arange(14) // 2, "sex": ["a", "b"] * 7, "n": np.arange(14) ** 2 + 500})
    options, outputs = {"ad": "ad", "group": "sex", "impressions": "n", "eligible": {"a": 0.5, "b": 0.5}}, []
    for name, block_pairs in (("one", 100), ("several", 5)):
        monkeypatch.setattr(ad_result, "BLOCK_PAIRS", block_pairs)
        audit = fairenvs.audit(export, **options, out=tmp_path / name)
        outputs.append((audit.to_json(), (tmp_path / name / "summary.csv").read_bytes()))
    assert outputs[0] == outputs[1]


def test_report_omits_curve_of_unknown_reach(tmp_path):
    table = pd.DataFrame({"ad": list("aabb"), "sex": list("fmfm"), "views": [60, 40, 50, 50], "reach": 0})
    options = {"group": "sex", "ad": "ad", "impressions": "views", "eligible": {"f": 0.5, "m": 0.5}}
    fairenvs.audit(table, reach="reach", out=tmp_path, **options)
    assert "at most 10% for 2 of 2 ads (100.0%), and at most 5% for 1 (50.0%)" in (tmp_path / "report.html").read_text()


def test_audit_without_impressions_states_the_cause_last(capsys):
    table = pd.DataFrame({"ad": list("aabb"), "sex": list("fmfm"), "views": 0})
    audit = fairenvs.audit(table, group="sex", ad="ad", impressions="views", eligible={"f": 0.5, "m": 0.5})
    print_analysis(audit, json=False)
    output = capsys.readouterr().out
    assert output.count("undefined") == 1 and output.strip().endswith("no ad has an impression in an eligible group.")


def test_ambiguous_eligible_audience_names_decimal_option():
    table = pd.DataFrame({"sex": ["f", "m"], "views": [60, 40], "audience": ["340", "12.000"]})
    with pytest.raises(fairenvs.InputError, match="decimal mark"):
        fairenvs.audit(table, group="sex", impressions="views", eligible_column="audience")
