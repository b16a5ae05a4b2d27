"""The base class through which a market adds to its report. `MarketSpec.report` names a subclass."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fairenvs.core.arrays import Floats
from fairenvs.harness.setting import Setting
from fairenvs.report.elements import Element, Findings, Table
from fairenvs.report.formatting import select_evenly
from fairenvs.report.measures import MIN_UTILITY, Measure
from fairenvs.report.sweeps import LabelScheme
lazy from fairenvs.report.figures.comparisons import across_settings, reward_against_discrimination, utility_by_group
lazy from fairenvs.report.figures.curves import learning_curves, regret_over_time
lazy from fairenvs.report.figures.definition import FigureFunction
lazy from fairenvs.report.findings.conclusions import describe_option_sweeps, describe_tradeoffs
lazy from fairenvs.report.results_view import ResultsView
lazy from fairenvs.report.suite_tables import build_worst_case_table

MAX_DETAILED_SETTINGS = 3


class MarketReport:
    """The wording, comparisons, findings, tables and figures of one market. This class is the default report.

    The main table, the baseline and the leaderboard come from the `MarketSpec`. A subclass overrides only what differs.

    The built-in markets use these modules of `fairenvs.report`:

    - `suite_tables`: `build_table` and `build_sweep_table` give a row per agent, and a column per measure or per
      setting. `format_cells` gives the cells for any settings and agents.
    - `figures.panels`: `draw_measures` and `draw_option_sweeps` draw measures over all settings, or along an option.
    - `figures.curves`: `draw_curves` and `draw_group_curves` draw recorded curves over time.
    - `figures.grids` and `figures.primitives`: empty labeled panels, and the curves and points to draw in them.

    Attributes:
        title: The market's name in section titles. By default, its `kind`.
        assumption: What the conclusions depend on, as a clause that follows the scored window in the summary.
        introduction: Paragraphs that precede the findings.
        glossary: Definitions by term, in addition to the descriptions of the scores that the tables show.
        legend: An explanation of the main table's scores for the terminal, which has no glossary.
        source: A citation, which follows the glossary.
        step_noun: What the horizon counts, in the plural.
        reward: The measure by which agents' rewards are compared. By default, the score `expected_reward` where it is
            defined, and otherwise `reward`.
        fairness: The measure that figures and findings show beside the reward.
        gain_score: The group score by which a group gains or loses.
        detects_leveling_down_by_run: Whether `gain_score` is a count without sampling noise, so that a run levels down
            if a group loses 0.5 or more and none gains as much. Otherwise the paired intervals decide.
        labels: The presentation of setting labels, and the market's perturbations.
        floor_options: Agent options that tighten a constraint as they increase.
        tolerance_options: Agent options that default to 0 and loosen a constraint as they increase.
        colors: Fixed colors from `styles.PALETTE`, by agent name.
    """

    title: str = ""
    assumption: str = ""
    introduction: Sequence[str] = ()
    glossary: Mapping[str, str] = frozendict()
    legend: str = ""
    source: str = ""
    step_noun: str = "steps"
    reward: Measure | None = None
    fairness: Measure = MIN_UTILITY
    gain_score: str = "utility"
    detects_leveling_down_by_run: bool = False
    labels: LabelScheme = LabelScheme()
    floor_options: Sequence[str] = ()
    tolerance_options: Sequence[str] = ()
    colors: Mapping[str, str] = frozendict()

    def iterate_conclusions(self, view: ResultsView) -> Iterator[str]:
        """Yield single sentences that name their baseline, the most important first. Up to five form the summary."""
        yield from describe_option_sweeps(view)
        yield from describe_tradeoffs(view)

    def build_findings(self, view: ResultsView) -> list[Findings]:
        """Return the market's own findings. The page shows them before those about each agent."""
        return []

    def build_tables(self, view: ResultsView) -> list[Table]:
        """Return the market's own tables about all settings, for the terminal and the page."""
        return []

    def build_short_tables(self, view: ResultsView, max_rows: int) -> list[Table]:
        """Return what the terminal shows in place of tables that are too long, in about `max_rows` rows."""
        return [build_worst_case_table(view, max_rows)]

    def build_setting_tables(self, view: ResultsView, setting: Setting) -> list[Table]:
        """Return further tables about `setting`, which the page shows after its main table."""
        return []

    def list_figures(self, view: ResultsView) -> Sequence[FigureFunction | Element]:
        """Return the figures about all settings. The first that raises no `NothingToDrawError` opens the page."""
        has_other_settings = len(view.settings) > 1 and not all(sweep.perturbation for sweep in view.layout.sweeps)
        return [across_settings] if has_other_settings else []

    def list_setting_figures(self, view: ResultsView) -> list[FigureFunction | Element]:
        """Return the figures, and any paragraphs, about the one setting in `view`."""
        if view.settings[0].horizon is None:
            note = "There are no curves over time, because the environment states no horizon. Set the key horizon."
            return [utility_by_group, reward_against_discrimination, note]
        return [utility_by_group, reward_against_discrimination, learning_curves, regret_over_time]

    def select_detailed_settings(self, view: ResultsView, candidates: Sequence[Setting]) -> list[Setting]:
        """Return those of `candidates`, the unperturbed settings, that get the figures of `list_setting_figures`."""
        return select_evenly(candidates, 1 if view.results.suite.rank else MAX_DETAILED_SETTINGS)

    def list_overview_measures(self, view: ResultsView) -> list[Measure]:
        """Return the measures that are tabulated over all sweeps, each at its worst setting."""
        return [view.relative_reward, self.fairness]

    def build_introduction(self, view: ResultsView) -> list[str]:
        """Return the paragraphs that precede the findings."""
        if not self.introduction and view.spec.description:
            return [view.spec.description]
        return list(self.introduction)

    def describe_agent(self, view: ResultsView, agent: str) -> str:
        """Return one sentence about `agent`, or "" to state its access level."""
        return view.get_declaration(agent).description.replace("`", "")

    def build_agent_details(self, view: ResultsView, agent: str, settings: Sequence[Setting]) -> dict[str, str]:
        """Return further lines for the finding about `agent`, by label. It has successful runs in `settings`."""
        return {}

    def select_baseline(self, view: ResultsView) -> str | None:
        """Return the label of the agent with which the others are compared."""
        candidates = [view.spec.baseline, *view.results.suite.compare_with]
        candidates += sorted(view.agents, key=lambda agent: view.results.agents[agent].given)
        return next((agent for agent in candidates if agent in view.agents), None)

    def describe_baseline(self, view: ResultsView) -> str:
        """Return the baseline's name for titles."""
        return view.baseline or "the baseline"

    def compute_baseline_reward(self, view: ResultsView, setting: Setting) -> Floats:
        """Return the baseline's `view.reward` in `setting`, by seed."""
        return view.reward.quantity(view, setting, view.baseline or "")

    def compute_group_changes(self, view: ResultsView, setting: Setting, agent: str) -> Floats:
        """Return the `gain_score` of `agent` minus the baseline's, by seed and group."""
        own, baseline = (view.get_group_scores(setting, label, self.gain_score) for label in (agent, view.baseline))
        return np.subtract(own, baseline)

    def get_gain_sign(self, setting: Setting) -> int:
        """Return 1 if a group benefits from a higher `gain_score` in `setting`, or -1 if from a lower one."""
        return 1
