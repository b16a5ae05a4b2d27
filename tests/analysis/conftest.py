from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fairenvs

SHARED = Path(__file__).parents[3] / "shared" / "data"


@pytest.fixture
def shared_directory():
    if not SHARED.is_dir():
        pytest.skip("the real data in ../shared/data is absent")
    return SHARED


@pytest.fixture
def small_market():
    return fairenvs.FeaturingMarket([[0.3, 0.2, 0.05], [0.05, 0.25, 0.4]], [0.7, 0.3], ["men", "women"], list("abc"))


@pytest.fixture
def sample_log():
    """Return a function that samples a log with a row per visit. `logging` holds each item's propensity."""

    def sample_rows(market, visits, logging=None, seed=0):
        rng, items = np.random.default_rng(seed), len(market.items)
        logging = np.array(logging or [1 / items] * items)
        group, item = rng.choice(len(market.groups), visits, p=market.shares), rng.choice(items, visits, p=logging)
        columns = {
            "group": pd.Categorical.from_codes(group, market.groups),
            "item": pd.Categorical.from_codes(item, market.items),
            "click": 1 * (rng.random(visits) < market.ctr[group, item]),
        }
        return pd.DataFrame(columns | {"propensity": logging[item]})

    return sample_rows
