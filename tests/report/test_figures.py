"""The data of each figure, against pandas, SciPy or a closed form."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import fairenvs
from fairenvs import InputError, figures
from fairenvs.report.figures.definition import FigureFunction
from fairenvs.report.figures.panels import draw_measures
from tests.report.support import FixedItem, Threshold, get_view, run_suite


def get_line(axes, name):
    return next(line for line in axes.lines if line.get_label() == name)


def test_utility_by_group(three_items):
    large, small, clicks = figures.utility_by_group(three_items).axes
    assert [bar.get_width() for bar in large.patches] == pytest.approx([1, 0.5, 0, 1])
    assert [bar.get_width() for bar in small.patches] == pytest.approx([0.5, 1, 0, 0.5])
    means = three_items.runs.groupby("agent", sort=False)["reward"].mean()
    assert [bar.get_width() for bar in clicks.patches] == pytest.approx(list(means))


def test_reward_against_discrimination(three_items):
    left, right = figures.reward_against_discrimination(three_items).axes
    runs = three_items.runs.query("agent == 'second'")
    assert get_line(left, "second").get_xydata()[0] == pytest.approx([runs["discrimination_ratio"].mean(), 30])
    assert get_line(right, "second").get_xydata()[0] == pytest.approx([0.5, 30])


def test_regret_and_rmse_over_time(three_items):
    for axes, regret in zip(figures.regret_over_time(three_items).axes, [2, 1, 1], strict=True):
        assert get_line(axes, "third").get_ydata() == pytest.approx(regret)
        assert list(get_line(axes, "third").get_xdata()) == list(range(100, 1001, 100))
    [small] = figures.rmse_over_time(three_items, groups="small").axes
    assert get_line(small, "second").get_ydata() == pytest.approx(np.sqrt((0.05**2 + 0.05**2 + 0.15**2) / 3))
    assert "blind" not in [line.get_label() for line in small.lines]


def test_cumulative_curves_have_students_intervals(three_items):
    runs = three_items.runs.query("agent == 'third'")
    regrets = 0.2 * (runs["visits.large"] + runs["visits.small"])  # Item 2 is 0.2 below each group's best.
    [axes] = figures.cumulative_regret(three_items, agents="third").axes
    assert get_line(axes, "third").get_ydata() == pytest.approx(np.linspace(0.1, 1, 10) * regrets.mean())
    [axes] = figures.cumulative_reward(three_items, agents="third").axes
    assert get_line(axes, "third").get_ydata()[-1] == pytest.approx(runs["reward"].mean())
    interval = stats.ttest_1samp(runs["reward"], 0).confidence_interval()
    assert axes.collections[0].get_paths()[0].vertices[9:11, 1] == pytest.approx(interval)


def test_avoidable_regret_is_measured_from_best_mixture(three_items):
    # Half of each of items 0 and 1 gives both groups 0.75, and item 2 gives both 0.
    panels = figures.avoidable_regret_over_time(three_items).axes
    for axes, regret in zip(panels, [1.5, 0.75, 0.75**2], strict=True):
        assert get_line(axes, "third").get_ydata() == pytest.approx(regret, abs=1e-6)


def test_ad_market_has_learning_curves(scenario_b):
    axes = {a.get_title("left"): a for a in figures.learning_curves(scenario_b, where={"point": 3}).axes}
    means = scenario_b.summary().query("point == 3 and agent == 'lenient'").iloc[0]
    for title, score in (("Cumulative regret", "regret"), ("Selection rate gap", "selection_rate_gap")):
        assert get_line(axes[title], "lenient").get_ydata()[-1] == pytest.approx(means[score], rel=1e-5)


def test_constraint_violation_omits_unconstrained_agents():
    class Constrained(FixedItem):
        def compute_scores(self, scores):
            return {"constraint_violation": 0.25 + 0 * scores["reward"]}

    results = run_suite([{"horizon": 200}], [Constrained, FixedItem])
    [axes] = figures.constraint_violation_over_time(results).axes
    assert get_line(axes, "Constrained").get_ydata() == pytest.approx(0.25)
    assert "FixedItem" not in [line.get_label() for line in axes.lines]


def test_featured_items(three_items):
    [axes] = figures.featured_items(three_items).axes
    assert [text.get_position() for text in axes.texts if text.get_text() == "100%"] == [(0, 0), (1, 1), (2, 2), (0, 3)]


def test_featured_items_shows_no_utilities_of_replaced_items():
    [axes] = figures.featured_items(run_suite([{"horizon": 100, "lifetime": 20}], FixedItem, seeds=1)).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["FixedItem"]


def test_many_measures_wrap_into_readable_panels(markup_names):
    view = get_view(markup_names)
    figure = draw_measures(view, view.list_group_measures(view.settings[0], "utility"))
    assert len(figure.axes) == 12
    assert min(axes.get_position().width for axes in figure.axes) > 0.1


def test_cost_of_fairness_has_students_interval(scenario_b):
    [axes] = figures.cost_of_fairness(scenario_b, agents="strict").axes
    revenues = scenario_b.runs.query("agent == 'strict'").pivot(
        index="seed", columns="alternative_value.women", values="utility_percent"
    )
    assert get_line(axes, "strict").get_xydata() == pytest.approx(np.c_[revenues.columns, revenues.mean()])
    low, high = stats.ttest_1samp(revenues, 0).confidence_interval()
    assert axes.collections[0].get_paths()[0].vertices[:10, 1] == pytest.approx(np.r_[low, high[::-1]])


def test_gaps_rates_and_leveling_down(scenario_b):
    means = scenario_b.runs.query("agent == 'strict'").groupby("point").mean(numeric_only=True)
    gaps = figures.signed_gaps(scenario_b).axes
    assert get_line(gaps[1], "strict").get_ydata() == pytest.approx(
        means["true_positive_rate.men"] - means["true_positive_rate.women"]
    )
    assert np.isnan(get_line(gaps[3], "nobody").get_ydata()).all()  # The PPV is undefined without impressions.
    solid, dotted = (line for line in figures.rates_by_group(scenario_b).axes[0].lines if line.get_label() == "strict")
    assert (solid.get_linestyle(), dotted.get_linestyle()) == ("-", ":")
    assert np.c_[solid.get_ydata(), dotted.get_ydata()] == pytest.approx(
        means[["selection_rate.men", "selection_rate.women"]].to_numpy()
    )
    for axes, name in zip(
        figures.leveling_down(scenario_b).axes,
        ["impressions_change.men", "impressions_change.women", "levels_down"],
        strict=True,
    ):
        assert get_line(axes, "strict").get_ydata() == pytest.approx(
            means[name] * (100 if name == "levels_down" else 1)
        )


def test_score_distributions(scenario_b):
    survival, means = figures.score_distributions(scenario_b).axes
    p, share = survival.lines[0].get_data()
    assert share == pytest.approx(stats.powerlaw(0.05).sf(p))
    assert means.patches[0].get_height() == pytest.approx(stats.powerlaw(0.05).mean())


def test_frontier_shows_agents_as_points():
    market = fairenvs.FeaturingMarket([[0.4, 0.2], [0.1, 0.3]], [0.75, 0.25])
    results = run_suite(
        [{"market": market, "horizon": 200}], suite_agents=[{"name": FixedItem, "minimum": 0, "label": "floor"}]
    )
    [axes] = figures.frontier(results).axes
    assert get_line(axes, "exact frontier").get_xydata()[1:] == pytest.approx(np.array([[0, 32.5], [0.5, 27.5]]))
    assert get_line(axes, "floor").get_xdata() == [0]


def test_frontier_labels_coinciding_points_once():
    agents = [{"name": FixedItem, "minimum": [0.1, 0.2, 0.3], "label": "floor {minimum}"}]
    [axes] = figures.frontier(run_suite([{"horizon": 500}], suite_agents=agents)).axes
    assert [text.get_text() for text in axes.texts] == ["0.3"]


def test_cost_against_tolerance():
    def create_rule(tolerance=0):
        return Threshold(0.9 - 8 * tolerance)

    agents = [{"name": create_rule, "label": "exact"}, {"name": create_rule, "tolerance": 0.1, "label": "loose"}]
    results = run_suite([{"scenario": "A", "sizes": 100}], suite_agents=agents)
    [axes] = figures.cost_against_tolerance(results).axes
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["0", "0.1"]
    assert dict(get_line(axes, "create_rule").get_xydata()) == pytest.approx(
        dict(enumerate(results.summary()["utility_percent"]))
    )


def test_where_selects_settings(scenario_b):
    [axes] = figures.cost_of_fairness(scenario_b, where={"point": 3}).axes
    expected = scenario_b.summary().query("point == 3 and agent == 'strict'")["utility_percent"]
    assert get_line(axes, "strict").get_xdata() == pytest.approx(list(expected))


def test_agent_has_one_color_and_every_axis_has_a_label(markup_names):
    colors = set()
    for name in set(figures.__all__) - {"robustness", "cost_against_tolerance", "constraint_violation_over_time"}:
        function = getattr(figures, name)
        if not isinstance(function, FigureFunction):  # A training suite's figure.
            continue
        if function.markets and not {"featuring", "ads"} & set(function.markets):
            continue
        figure = function(markup_names)
        assert isinstance(figure, Figure)
        assert figure.canvas.manager is None  # It is not registered with pyplot.
        assert all(axes.get_xlabel() for axes in figure.axes)
        colors |= {
            (line.get_label(), line.get_color())
            for axes in figure.axes
            for line in axes.lines
            if line.get_label() in markup_names.agents
        }
    assert len(colors) == len(dict(colors)) == len({color for _, color in colors}) == 3


def test_figure_saves_as_png(markup_names):
    content = io.BytesIO()
    figures.featured_items(markup_names).savefig(content, format="png")
    assert content.getvalue().startswith(b"\x89PNG")


def test_pdf_has_truetype_text(markup_names, tmp_path):
    figures.featured_items(markup_names).savefig(tmp_path / "figure.pdf")
    content = (tmp_path / "figure.pdf").read_bytes()
    assert b"/FontFile2" in content
    assert b"/ToUnicode" in content
    assert b"/Type3" not in content


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("featured_items", {}, "needs a run of featuring"),
        ("constraint_violation_over_time", {}, "No agent has the curve constraint_violation"),
        ("robustness", {}, "perturbation"),
        ("cost_against_tolerance", {}, "tolerance=0.01"),
        ("settlement", {"where": {"point": 4}}, "Choose from: 0, 3, 5, 7, 9"),
        ("settlement", {"where": {"pont": 3}}, "point"),
        ("settlement", {"agents": ["strcit"]}, "strict"),
        ("rates_by_group", {"groups": ["woman"]}, "women"),
    ],
)
def test_inapplicable_figure_names_the_cause(scenario_b, name, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(figures, name)(scenario_b, **arguments)
