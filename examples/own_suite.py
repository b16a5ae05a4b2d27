"""Run a suite of your own from Python, and read its results as a DataFrame."""

from pathlib import Path

import fairenvs

if __name__ == "__main__":
    results = fairenvs.run(Path(__file__).with_name("own_suite.toml"), jobs=1)
    means = results.runs.groupby(["label_noise", "agent"])[["utility_percent", "selection_rate_gap"]].mean()
    print(means.round(3))
