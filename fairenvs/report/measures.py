"""Measures: labeled quantities by seed, from which tables, figures and findings are built."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fairenvs.core.arrays import Floats
from fairenvs.harness.setting import Setting
lazy from fairenvs.report.results_view import ResultsView

# Returns one value per seed for an agent in a setting, so that differences are paired. NaN is undefined.
type Quantity = Callable[[ResultsView, Setting, str], Floats]
type Optimum = Callable[[ResultsView, Setting], ArrayLike]

OPTIMUM_LABEL = "exact optimum"


@dataclass(frozen=True)
class Measure:
    """A column of a table, or the value axis of a panel.

    Attributes:
        label: The column heading or axis label.
        quantity: The function that computes the values.
        digits: The minimum number of decimals in a table.
        higher_is_better: The direction of improvement, or None if there is none.
        reference: A value that a figure marks with a line, such as 0 for a difference.
        bounds: The range of possible values. An interval beyond it does not widen an axis.
        optimum: A function that returns a setting's exact optimum, as one number or by seed. Tables and figures show it
            beside the agents.
        secondary: A second quantity, which a figure draws dotted.
        includes_agent: Whether a figure draws the agent with this label.
        applies_to: Whether the measure has a meaning in a setting.
    """

    label: str
    quantity: Quantity
    digits: int = 3
    higher_is_better: bool | None = None
    reference: float | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    optimum: Optimum | None = None
    secondary: Quantity | None = None
    includes_agent: Callable[[str], bool] = lambda agent: True
    applies_to: Callable[[Setting], bool] = lambda setting: True

    def subtract_baseline(self) -> Measure:
        """Return this measure minus the baseline's on the same seed."""

        def compute_difference(view: ResultsView, setting: Setting, agent: str) -> Floats:
            return self.quantity(view, setting, agent) - self.quantity(view, setting, view.baseline or "")

        return Measure(self.label, compute_difference, self.digits, self.higher_is_better, reference=0)

    def compute_optimum(self, view: ResultsView, setting: Setting, agent: str = "") -> Floats:
        """Return `optimum` by seed, or NaN if there is none. It accepts an `agent` so that it is a `Quantity`."""
        return np.full(view.seed_count, self.optimum(view, setting) if self.optimum else np.nan, float)


def select_score(name: str, factor: float = 1.0) -> Quantity:
    """Return the quantity that is `factor` times the score `name`, such as "reward" or "utility.minority"."""
    return lambda view, setting, agent: factor * view.get_scores(setting, agent, name)


def _compute_min_utility(view: ResultsView, setting: Setting, agent: str) -> Floats:
    """Return the utility of the worst-off group, by seed."""
    return 1 - view.get_scores(setting, agent, "ethical_regret_egalitarian")


MIN_UTILITY = Measure("Utility of the worst-off group", _compute_min_utility, 2, higher_is_better=True, bounds=(0, 1))
SELECTION_RATE_GAP = Measure("Selection rate gap", select_score("selection_rate_gap"), 3, False, reference=0)
