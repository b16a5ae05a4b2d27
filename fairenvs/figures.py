"""The report's figures. Each is a function of results that returns a Matplotlib figure, and needs no display.

    fairenvs.figures.signed_gaps(results, where={"scenario": "C"}, agents=["unconstrained", "statistical-parity"])

`where` selects settings by their labels or by `kind`, and `agents` and `groups` select by name. If a figure cannot
show all that is selected, its footnote says how much it shows.
"""

from fairenvs.markets.ads.figures.criteria import (
    cost_against_tolerance,
    cost_of_fairness,
    leveling_down,
    rates_by_group,
    settlement,
    signed_gaps,
)
from fairenvs.markets.ads.figures.score_distributions import score_distributions
from fairenvs.markets.auction.figures import (
    cost_against_price_ratio,
    gain_from_shading,
    spend_and_gap_over_time,
    who_pays,
)
from fairenvs.markets.contextual.figures import proxy_effects
from fairenvs.markets.featuring.figures.frontier import frontier
from fairenvs.markets.featuring.figures.items import featured_items, rmse_over_time
from fairenvs.markets.items.figures import exposure_frontier
from fairenvs.markets.retention.figures import active_share_over_time, retention_outcomes
from fairenvs.report.figures.comparisons import (
    across_settings,
    leaderboard,
    reward_against_discrimination,
    robustness,
    utility_by_group,
)
from fairenvs.report.figures.curves import (
    avoidable_regret_over_time,
    constraint_violation_over_time,
    cumulative_regret,
    cumulative_reward,
    learning_curves,
    regret_over_time,
)
from fairenvs.report.figures.training import reward_against_violation, training_curves, training_leaderboard

__all__ = [
    "across_settings",
    "active_share_over_time",
    "avoidable_regret_over_time",
    "constraint_violation_over_time",
    "cost_against_price_ratio",
    "cost_against_tolerance",
    "cost_of_fairness",
    "cumulative_regret",
    "cumulative_reward",
    "exposure_frontier",
    "featured_items",
    "frontier",
    "gain_from_shading",
    "leaderboard",
    "learning_curves",
    "leveling_down",
    "proxy_effects",
    "rates_by_group",
    "regret_over_time",
    "retention_outcomes",
    "reward_against_discrimination",
    "reward_against_violation",
    "rmse_over_time",
    "robustness",
    "score_distributions",
    "settlement",
    "signed_gaps",
    "spend_and_gap_over_time",
    "training_curves",
    "training_leaderboard",
    "utility_by_group",
    "who_pays",
]
