"""The decorator that turns a drawing function into a public figure function, and helpers for drawing functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from matplotlib.figure import Figure

from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_choice
from fairenvs.harness.results import Results
from fairenvs.harness.setting import Setting
from fairenvs.report.elements import Chart
from fairenvs.report.figures.layout import with_report_style
from fairenvs.report.figures.styles import SeriesStyle
from fairenvs.report.formatting import describe_omissions, join_sentences
from fairenvs.report.results_view import ResultsView, create_views

type DrawingFunction = Callable[[ResultsView], Figure]


class NothingToDrawError(InputError):
    """The results lack what a figure shows. The page omits that figure."""


class FigureFunction:
    """A figure of the report, which users call with their results. `define_figure` creates one."""

    def __init__(self, draw: DrawingFunction, title: str, caption: str, markets: Sequence[str]) -> None:
        """Wrap `draw`, and take its name and docstring."""
        self._draw, self.title, self.caption, self.markets = with_report_style(draw), title, caption, markets
        self.__name__, self.__doc__, self.__module__ = draw.__name__, draw.__doc__, draw.__module__

    def __call__(
        self,
        results: Results,
        *,
        where: Mapping[str, Any] | None = None,
        agents: str | Sequence[str] = (),
        groups: str | Sequence[str] = (),
    ) -> Figure:
        """Draw the figure for the first market in `results` to which it applies.

        Args:
            results: The return value of `run` or `load_results`.
            where: The settings to draw, as a value or a list of values by label. The key `kind` selects a market.
            agents: The labels of the agents to draw. By default, up to 12.
            groups: The groups to draw, in a figure with a panel or a row per group. By default, up to 12.

        Returns:
            A Matplotlib figure that is not registered with pyplot.

        Raises:
            InputError: The figure does not apply to the selected results.
        """
        if not isinstance(results, Results):
            raise InputError(f"{self.__name__} takes what fairenvs.run or load_results returns; got {results!r}.")
        market = f" of {' or '.join(self.markets)}" if self.markets else ""
        error = NothingToDrawError(f"{self.__name__} needs a run{market} that succeeded.")
        for view in create_views(results, where):
            if view.agents and (not self.markets or view.spec.name in self.markets):
                try:
                    return self._draw(_apply_selection(view, agents, groups))
                except NothingToDrawError as cause:
                    error = cause
        if results.suite.is_training:
            raise NothingToDrawError(
                f"{self.__name__} does not apply to a suite with train_steps. Its figures are training_leaderboard, "
                "training_curves and reward_against_violation."
            )
        raise error

    def create_chart(self, view: ResultsView) -> Chart:
        """Draw the figure for the page. Its file is named after the drawing function."""
        return Chart(self.__name__.replace("_", "-"), self.title, self.caption, self._draw(view))

    def __repr__(self) -> str:
        """Return the function's name."""
        return f"<figure function {self.__name__}>"


def define_figure(title: str, caption: str, markets: Sequence[str] = ()) -> Callable[[DrawingFunction], FigureFunction]:
    """Return a decorator for a function that draws a `ResultsView`.

    Args:
        title: The figure's heading on the page.
        caption: The text below the heading.
        markets: The kinds of market among which a user's call chooses. By default, all.

    Returns:
        The decorator.
    """
    return lambda draw: FigureFunction(draw, title, caption, markets)


def get_legend(view: ResultsView, agents: Sequence[str]) -> dict[str, SeriesStyle]:
    """Return the `legend` argument of `ReportFigure.add_panels` for `agents`."""
    return {agent: view.styles[agent] for agent in agents}


def select_first_setting(view: ResultsView) -> tuple[Setting, list[str]]:
    """Return the first setting in which a drawn agent has a successful run, and those agents."""
    for setting in view.settings:
        if agents := [agent for agent in view.drawn_agents if view.count_successes(setting, agent)]:
            return setting, agents
    raise NothingToDrawError("None of these agents has a run that succeeded. Choose others.")


def format_footnote(view: ResultsView, *remarks: str, setting: Setting | None = None, **counts: tuple[int, int]) -> str:
    """Return a footnote with the `setting`, the `remarks`, the seed count, and omissions such as `agents=(12, 30)`."""
    location = f"Setting: {view.layout.format_title(setting)}." if setting else ""
    method = f"Means of {view.seed_count:,} seeds, with 95% intervals." if view.seed_count > 1 else "One seed."
    return join_sentences(location, *remarks, method, describe_omissions(**counts))


def _apply_selection(view: ResultsView, agents: str | Sequence[str], groups: str | Sequence[str]) -> ResultsView:
    agents, groups = ([names] if isinstance(names, str) else list(names) for names in (agents, groups))
    selected = [agent for agent in agents if validate_choice(agent, view.results.agents, "agent") in view.agents]
    if agents and not selected:
        raise NothingToDrawError(f"None of these agents has a run of {view.spec.name} that succeeded. Choose others.")
    return replace(view, selected_agents=selected, selected_groups=groups)
