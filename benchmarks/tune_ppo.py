"""Score settings of the PPO variants on the tuning tasks. Each variant gets the same number of settings.

python benchmarks/tune_ppo.py           # the grid
python benchmarks/tune_ppo.py SPEC...   # given agents, such as ppo-lagrangian,learning_rate=0.01
"""

import sys
from pathlib import Path

import fairenvs

TASKS = ["tune-featuring", "tune-ads", "tune-bidding", "tune-retention", "tune-slates"]  # one for each market
GAINS = ((3, 0.6), (10, 2), (30, 6), (100, 20), (30, 1.5))
GRID = [
    *(f"ppo-lagrangian,proportional_gain={gain},integral_gain={integral_gain}" for gain, integral_gain in GAINS),
    *(f"a-ppo,violation_weight={weight},increase_weight={weight}" for weight in (0.3, 1, 3, 10, 30)),
    *(f"elbert-po,penalty_weight={weight}" for weight in (10, 30, 55, 100, 300)),
]

if __name__ == "__main__":
    suite = Path(__file__).with_name("tuning-tasks.toml")
    results = fairenvs.run(suite, sys.argv[1:] or GRID, only=True, where={"task": TASKS})
    for score in ("normalized_reward", "constraint_violation", "train_seconds", "benchmark_score"):
        table = results.runs.pivot_table(score, "agent", "setting", margins=True, margins_name="mean")
        print(f"\n{score}\n{table.drop('mean').round(3).to_string()}")
