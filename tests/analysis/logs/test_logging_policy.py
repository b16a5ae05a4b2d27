"""Logs whose item mix changes over time, and propensities that the counts contradict."""

import numpy as np
import pandas as pd
import pytest

import fairenvs
from fairenvs import FeaturingMarket, InputError
from fairenvs.markets.items.mixture_file import save_mixture
from fairenvs.report.terminal.suite_results import print_results

COLUMNS = {"group": "group", "item": "item", "click": "click"}
TRUE_CTR = [0.04, 0.056]  # of the items "bad" and "good", averaged over both halves
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def sample_drifting_log(bad_shares=(0.1, 0.9), visits=100_000, cycles=1, seed=0):
    """All CTRs triple in every second period. `bad_shares` is the share of the worse item in each of the two."""
    rng, period = np.random.default_rng(seed), np.arange(visits) * 2 * cycles // visits
    is_bad = rng.random(visits) < np.array(bad_shares)[period % 2]
    ctr = np.where(is_bad, *TRUE_CTR) * np.where(period % 2, 1.5, 0.5)
    columns = {"group": rng.choice(["men", "women"], visits), "item": np.where(is_bad, "bad", "good")}
    return pd.DataFrame(columns | {"click": rng.random(visits) < ctr})


def add_timestamps(log, name="timestamp"):
    return log.assign(**{name: pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(len(log)), "s")})


def count_by_half(log, name):
    halves = np.where(np.arange(len(log)) < len(log) / 2, "first half", "second half")
    return (
        log.groupby([pd.Series(halves, name=name), "group", "item"]).click.agg(visits="size", click="sum").reset_index()
    )


def assert_unbiased(market):
    """The tolerance is 3 standard errors, under 0.012. The raw CTRs are off by about 0.02."""
    assert market.items == ("bad", "good")
    standard_errors = np.sqrt(market.shares**2 @ (market.ctr * (1 - market.ctr) / market.evidence.sample[0]))
    assert (abs(market.shares @ market.ctr - TRUE_CTR) < 3 * standard_errors).all()
    assert (standard_errors < 0.004).all()


@pytest.mark.parametrize(
    "options", [{}, {"bad_shares": (0.3, 0.95)}, {"cycles": 40}], ids=["equal totals", "uneven totals", "daily cycle"]
)
def test_market_adjusts_for_row_order(options):
    market = fairenvs.market_from_log(sample_drifting_log(**options), **COLUMNS)
    assert_unbiased(market)
    assert "adjusted for time" in market.notes[0]


@pytest.mark.parametrize("time_format", ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M", "%s"])
def test_market_detects_time_column_of_shuffled_log(time_format, tmp_path):
    log = add_timestamps(sample_drifting_log(visits=60_000), "Event Time").sample(frac=1, random_state=0)
    log.to_csv(tmp_path / "log.csv", index=False, date_format=time_format)
    assert_unbiased(fairenvs.market_from_log(tmp_path / "log.csv", **COLUMNS))


def test_market_combines_date_and_hour_columns():
    log = sample_drifting_log(cycles=5)
    hours = np.arange(len(log)) * 120 // len(log)
    log = log.assign(day=hours // 24, hour=hours % 24).sort_values("item")
    assert_unbiased(fairenvs.market_from_log(log, **COLUMNS))


def test_market_adjusts_for_drift_that_cancels_between_groups():
    men, women = (
        sample_drifting_log().assign(group="men"),
        sample_drifting_log((0.9, 0.1), seed=1).assign(group="women"),
    )
    market = fairenvs.market_from_log(pd.concat([men, women]).sort_index(kind="stable"), **COLUMNS)
    assert market.ctr == pytest.approx(np.array([TRUE_CTR] * 2), abs=0.005)


def test_counts_are_standardized_over_periods():
    counts = count_by_half(sample_drifting_log(), "wave")
    with pytest.raises(InputError, match=r"several rows for one group and item.*`time`"):
        fairenvs.market_from_log(counts, **COLUMNS, visits="visits")
    market = fairenvs.market_from_log(counts, **COLUMNS, visits="visits", time="wave", shrink=False)
    shares = counts.groupby(["wave", "group"]).visits.transform("sum") / counts.groupby("group").visits.transform("sum")
    expected = (counts.click / counts.visits * shares).groupby([counts.group, counts.item]).sum()
    assert market.ctr.ravel() == pytest.approx(expected.to_numpy())


def test_evaluate_adjusts_for_row_order(tmp_path):
    agents = {item: tmp_path / f"{item}.json" for item in ("bad", "good")}
    for item, path in agents.items():
        save_mixture(path, {item: 1}, "utilitarian")
    analysis = fairenvs.evaluate(sample_drifting_log(), **COLUMNS, agents=agents)
    for item, ctr in zip(agents, TRUE_CTR, strict=True):
        assert analysis[item].scores["reward_per_visit"].mean == pytest.approx(ctr, abs=0.005)
    assert analysis["utilitarian-mix"].diagnostics["mix"] == {"good": 1}


def test_uniform_log_is_not_adjusted():
    log = sample_drifting_log((0.5, 0.5))
    for rows, visits in ((log, None), (log.sort_values("click"), None), (count_by_half(log, "wave"), "visits")):
        market = fairenvs.market_from_log(rows, **COLUMNS, visits=visits)
        assert (market.notes, market.evidence.effective_clicks) == ((), None)


def test_time_column_that_follows_the_click_is_ignored():
    log = sample_drifting_log()
    assert_unbiased(fairenvs.market_from_log(log.assign(time=30 * log["click"]), **COLUMNS))


def test_unrelated_date_columns_do_not_hide_drift():
    log = sample_drifting_log()
    dates = {"article_date": log["item"].map({"bad": 1, "good": 2}), "month": np.arange(len(log)) % 12}
    assert_unbiased(fairenvs.market_from_log(log.assign(**dates), **COLUMNS))


def test_counts_by_date_with_total_row_are_adjusted(tmp_path):
    counts = count_by_half(sample_drifting_log(), "date").replace(
        {"first half": "2024-01-01", "second half": "2024-01-02"}
    )
    total = pd.DataFrame([{"group": "Total", **counts[["visits", "click"]].sum()}])
    pd.concat([counts, total]).to_csv(tmp_path / "log.csv", index=False)
    assert_unbiased(fairenvs.market_from_log(tmp_path / "log.csv", **COLUMNS, visits="visits"))


UNADJUSTABLE_LOGS = {
    "no overlap": lambda: sample_drifting_log((0, 1)),
    "item withdrawn every night": lambda: sample_drifting_log((0, 0.9), cycles=30),
    "shuffled, with uneven totals": lambda: sample_drifting_log((0.3, 0.95)).sample(frac=1, random_state=0),
}


@pytest.mark.parametrize("case", UNADJUSTABLE_LOGS)
@pytest.mark.parametrize("analyze", [fairenvs.market_from_log, fairenvs.evaluate])
def test_unadjustable_log_is_rejected(analyze, case):
    with pytest.raises(InputError, match=r"not uniform.*cannot be adjusted for time.*`assume_unconfounded`"):
        analyze(UNADJUSTABLE_LOGS[case](), **COLUMNS)


def test_override_is_repeated_by_every_result(tmp_path, capsys):
    log, path = sample_drifting_log((0, 1)), tmp_path / "market.json"
    fairenvs.market_from_log(log, **COLUMNS, assume_unconfounded=True, out=path)
    market = FeaturingMarket.load(path)
    (note,) = market.notes
    assert "may be confounded" in note and market.sample_for_seed(0).notes == (note,)
    assert fairenvs.evaluate(log, **COLUMNS, assume_unconfounded=True).notes[0] == note
    options = {"only": True, "seeds": 1, "horizon": 10, "jobs": 1, "out": tmp_path / "results"}
    results = fairenvs.run("ethical-bandits", "uniform", market=path, **options)
    print_results(results)
    outputs = {
        "terminal": " ".join(capsys.readouterr().out.split()),
        "str": str(results),
        "json": results.document.to_json(),
    }
    outputs |= {
        "page": fairenvs.write_report(results).read_text(),
        "csv": (tmp_path / "results/summary.csv").read_text(),
    }
    assert [name for name, text in outputs.items() if "may be confounded" not in text] == []
    new_log, mixture = sample_drifting_log((0.5, 0.5)), tmp_path / "results/utilitarian-mix.json"
    assert note in fairenvs.evaluate(new_log, **COLUMNS, agent=mixture, only=True).notes[0]


def test_market_adjusts_for_changing_candidates():
    # Item a has half the CTR of c. It is offered only when all CTRs are tripled, as the shared item b shows.
    rows = [("a", "a|b", 9000), ("b", "a|b", 12_000), ("b", "b|c", 4000), ("c", "b|c", 6000)]
    log = pd.DataFrame(rows, columns=["item", "offered", "click"]).assign(group="g", visits=150_000)
    options = COLUMNS | {"visits": "visits", "offered": "offered", "shrink": False}
    assert fairenvs.market_from_log(log, **options).ctr[0] == pytest.approx([0.04, 0.16 / 3, 0.08], rel=1e-4)
    with pytest.raises(InputError, match="no item in common"):
        fairenvs.market_from_log(log.assign(item=list("abcd"), offered=["a|b", "a|b", "c|d", "c|d"]), **options)


@pytest.mark.parametrize("analyze", [fairenvs.market_from_log, fairenvs.evaluate])
@pytest.mark.parametrize(
    ("visits", "propensities"),
    [([2000, 8000], [0.5, 0.5]), ([5000, 5000], [0.8, 0.2]), ([1000, 4000, 5000], [0.5, 0.5, 0.5])],
)
def test_contradicted_propensities_are_rejected(analyze, visits, propensities):
    log = pd.DataFrame({"group": "g", "item": list("abc")[: len(visits)], "n": visits, "p": propensities, "click": 200})
    with pytest.raises(InputError, match="contradict its propensities"):
        analyze(log, **COLUMNS, visits="n", propensity="p")


def test_constant_propensities_are_rejected_if_the_mix_drifts():
    with pytest.raises(InputError, match="contradict its propensities"):
        fairenvs.evaluate(sample_drifting_log().assign(p=0.5), **COLUMNS, propensity="p")


def test_deterministic_logging_supports_no_estimate():
    log = sample_drifting_log((0, 1)).assign(p=1.0)
    with pytest.raises(InputError, match="could be shown in only about 50% of the visits"):
        fairenvs.market_from_log(log, **COLUMNS, propensity="p")
    assert np.isnan(fairenvs.evaluate(log, **COLUMNS, propensity="p")["uniform"].scores["reward_per_visit"].mean)
