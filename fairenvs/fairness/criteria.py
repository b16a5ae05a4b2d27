"""The fairness criteria of *Fairness in Online Ad Delivery*: each requires one rate to be equal across groups.

With p a user's click probability and d the probability of showing them the ad, every rate is a ratio of
sums over a group.
"""

from typing import Any, NamedTuple

from fairenvs.core.validation import validate_choice


def format_gap_name(rate: str) -> str:
    """Return the name of the score that is the highest group's `rate` minus the lowest group's."""
    return f"{rate}_gap"


class Criterion(NamedTuple):
    """A rate in which each selected user has the weight `per_user + per_click * p`.

    Attributes:
        rate: The name of the rate's score.
        meaning: A one-sentence description for reports.
        per_user: The constant term of a user's weight.
        per_click: The coefficient of p in it.
        is_mean: If true, the rate is the mean weight of the selected users, which is not linear in d. Otherwise it is
            their share of the group's total weight.
        picks_shown: Whether the selected users are those shown the ad, or those not shown it.
    """

    rate: str
    meaning: str
    per_user: float
    per_click: float
    is_mean: bool = False
    picks_shown: bool = True

    @property
    def gap(self) -> str:
        """The name of the score that the criterion requires to be 0."""
        return format_gap_name(self.rate)

    def compute_fraction(self, n: Any, p: Any, d: Any, dp: Any) -> tuple[Any, Any]:
        """Return the rate's numerator and denominator, from a group's size, Σp, Σd and Σdp."""
        users, clicks = (d, dp) if self.picks_shown else (n - d, p - dp)
        return self._sum_weights(users, clicks), users if self.is_mean else self._sum_weights(n, p)

    def _sum_weights(self, users: Any, clicks: Any) -> Any:
        return self.per_user * users + (self.per_click * clicks if self.per_click else 0.0)  # clicks may be NaN


# Each entry is also a name that `fit_thresholds` takes, an agent, a rate and a gap.
CRITERIA = {
    "statistical-parity": Criterion(  # Σd / n
        "selection_rate", "The same share of each group sees the ad.", 1.0, 0.0
    ),
    "equal-opportunity": Criterion(  # Σdp / Σp
        "true_positive_rate", "The same share of each group's would-be clickers sees the ad.", 0.0, 1.0
    ),
    "fpr-parity": Criterion(  # Σd(1 - p) / Σ(1 - p)
        "false_positive_rate", "The same share of each group's non-clickers sees the ad.", 1.0, -1.0
    ),
    "predictive-parity": Criterion(  # Σdp / Σd
        "positive_predictive_value", "Those who see the ad click equally often in each group.", 0.0, 1.0, is_mean=True
    ),
    "for-parity": Criterion(  # Σ(1 - d)p / Σ(1 - d)
        "false_omission_rate",
        "Those passed over would have clicked equally often in each group.",
        0.0,
        1.0,
        is_mean=True,
        picks_shown=False,
    ),
}
LINEAR_CRITERIA = tuple(name for name, criterion in CRITERIA.items() if not criterion.is_mean)


def get_linear_criterion(name: str) -> Criterion:
    """Return the criterion `name`, or raise `InputError` if it is not in `LINEAR_CRITERIA`."""
    return CRITERIA[validate_choice(name, LINEAR_CRITERIA, "linear criterion")]
