import numpy as np
import pandas as pd
import pytest

import fairenvs
from fairenvs import InputError, market_from_log

AUTHORS = {"sport": "Ann", "health": "007", "politics": "Ann"}
COLUMNS = {"group": "gender", "item": "article", "click": "clicked", "provider": "author"}


@pytest.fixture
def log():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"gender": rng.choice(["f", "m"], 6000), "article": rng.choice(list(AUTHORS), 6000)})
    clicked = rng.random(6000) < np.where(log["article"] == "health", 0.5, 0.1)
    return log.assign(author=log["article"].map(AUTHORS), device=rng.choice(["a", "b"], 6000), clicked=clicked)


@pytest.mark.parametrize("feature", [None, "device"])
def test_market_takes_providers_from_the_log(log, feature, tmp_path):
    log.to_csv(tmp_path / "log.csv", index=False)
    market = market_from_log(tmp_path / "log.csv", feature=feature, out=tmp_path / "market.json", **COLUMNS)
    assert dict(zip(market.items, market.providers, strict=True)) == AUTHORS
    results = fairenvs.run("providers", "two-sided", only=True, market=tmp_path / "market.json", seeds=1, horizon=200)
    assert results.runs["exposure_share.007"].between(0, 1).all()


def test_total_row_of_a_count_file_names_no_provider(log, tmp_path):
    counts = log.groupby(["gender", "article", "author"])["clicked"].agg(clicked="sum", visits="size").reset_index()
    counts.loc[len(counts)] = ["Total", "", "", counts["clicked"].sum(), counts["visits"].sum()]
    counts.to_csv(tmp_path / "counts.csv", index=False)
    with pytest.warns(UserWarning, match="(?i)total"):
        market = market_from_log(tmp_path / "counts.csv", visits="visits", **COLUMNS)
    assert dict(zip(market.items, market.providers, strict=True)) == AUTHORS


@pytest.mark.parametrize(("author", "message"), [("Bo", "The item 'sport' has the providers"), ("", "a provider")])
def test_item_needs_exactly_one_provider(log, author, message):
    log.loc[log.index[log["article"] == "sport"][-1], "author"] = author
    with pytest.raises(InputError, match=message):
        market_from_log(log, **COLUMNS)


def test_spelling_variants_of_provider_are_merged(log):
    log.loc[log["article"] == "politics", "author"] = "ANN"
    with pytest.warns(UserWarning, match="count as one provider"):
        market = market_from_log(log, **COLUMNS)
    providers = dict(zip(market.items, market.providers, strict=True))
    assert providers["politics"] == providers["sport"] != providers["health"]
