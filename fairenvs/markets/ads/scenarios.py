"""Scenarios A to D2 of Baumann, Sapiezynski, Heitz and Hannák, *Fairness in Online Ad Delivery* (2024)."""

from typing import Any, NamedTuple

import numpy as np

from fairenvs.core.errors import InputError
from fairenvs.core.validation import validate_choice, validate_float, validate_integer
from fairenvs.markets.ads.market import AdMarket

POINT_COUNT = 10


class Scenario(NamedTuple):
    """The parameter `swept` runs in equal steps from `first` to `last`. Men's alternative value is always 0.03."""

    click_value: float
    k_men: float
    k_women: float
    swept: str
    first: float
    last: float


SCENARIOS = {
    "A": Scenario(1.0, 0.05, 0.05, "click_value", 0.03, 1.0),
    "B": Scenario(0.2, 0.05, 0.05, "alternative_value.women", 0.03, 1.0),
    "C": Scenario(1.0, 0.05, 0.05, "k.women", 0.05, 0.005),
    "D": Scenario(0.2, 0.05, 0.01, "alternative_value.women", 0.03, 1.0),
    "A2": Scenario(1.0, 0.4, 0.4, "click_value", 0.03, 1.0),
    "B2": Scenario(0.2, 0.4, 0.4, "alternative_value.women", 0.03, 1.0),
    "C2": Scenario(1.0, 0.4, 0.4, "k.women", 0.4, 0.01),
    "D2": Scenario(0.2, 0.4, 0.01, "alternative_value.women", 0.03, 1.0),
}


def create_scenario_market(name: str, point: int = POINT_COUNT - 1) -> AdMarket:
    """Create the market of scenario `name` at step `point` of its sweep."""
    scenario = SCENARIOS[validate_choice(name, SCENARIOS, "scenario")]
    values = np.linspace(scenario.first, scenario.last, POINT_COUNT)
    swept = {scenario.swept: round(float(values[validate_integer(point, "point", 0, POINT_COUNT - 1)]), 12)}
    return AdMarket(
        {"men": 1000, "women": 1000},
        [scenario.k_men, swept.get("k.women", scenario.k_women)],
        click_value=swept.get("click_value", scenario.click_value),
        alternative_value=[0.03, swept.get("alternative_value.women", 0.03)],
        protected="women",
    )


def create_ad_market(
    market: AdMarket | None, scenario: str, point: int, budget_share: float | None, **overrides: Any
) -> AdMarket:
    """Return `market`, or else the scenario's, with the `overrides` that are not None. See `AdEnv` for the rest."""
    if market is not None and not isinstance(market, AdMarket):
        raise InputError(f"market must be an AdMarket; got {market!r}.")
    overrides = {name: value for name, value in overrides.items() if value is not None}
    market = (market or create_scenario_market(scenario, point)).replace(**overrides)
    if budget_share is None:
        return market
    if "budget" in overrides:
        raise InputError("Give budget or budget_share, not both.")
    impressions = validate_float(budget_share, "budget_share", 0) * market.compute_unconstrained_impressions()
    return market.replace(budget=min(round(impressions), market.user_count))
