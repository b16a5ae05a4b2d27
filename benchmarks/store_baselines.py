"""Compute the stored results of benchmark-v1. It takes about an hour of CPU time, and resumes after an interruption.

python benchmarks/store_baselines.py DIRECTORY
"""

import subprocess
import sys
from pathlib import Path

import fairenvs

OUTPUT_FILE = Path(__file__).parents[1] / "fairenvs" / "markets" / "suites" / "benchmark-v1.json"
# The keywords of `fairenvs.run`, by results directory. A hand-written agent gets its task's bound where it takes one.
RUNS = {
    "ppo": {"agents": ["ppo", "ppo-lagrangian", "a-ppo", "elbert-po"]},
    "cma": {"agents": ["cma"]},
    "cma-10m": {"agents": ["cma"], "train_steps": 10_000_000},
    "featuring": {"agents": ["floor,minimum=0.75"], "where": {"task": "featuring-floor"}},
    "ads-parity": {"agents": ["online-parity"], "where": {"task": "ads-parity"}},
    "ads-opportunity": {"agents": ["online-parity,criterion=equal-opportunity"], "where": {"task": "ads-opportunity"}},
    "pacing": {"agents": ["pacing"], "where": {"task": ["bidding-budget", "bidding-parity", "bidding-blind"]}},
    "parity-pacing": {"agents": ["parity-pacing"], "where": {"task": "bidding-parity"}},
    "retention": {
        "agents": ["retention-aware,objective=egalitarian"],
        "where": {"task": ["retention-opposed", "retention-yahoo"]},
    },
    "slates-users": {"agents": ["two-sided,exposure_floor=0,minimum=0.9"], "where": {"task": "slates-users"}},
    "slates-providers": {"agents": ["two-sided"], "where": {"task": "slates-providers"}},
}

if __name__ == "__main__":
    directories = [Path(sys.argv[1]) / name for name in RUNS]
    for directory, arguments in zip(directories, RUNS.values(), strict=True):
        fairenvs.run("benchmark-v1", only=True, out=directory, resume=directory.exists(), **arguments)
    subprocess.run([sys.executable, "-m", "fairenvs", "store", *directories, "--out", OUTPUT_FILE], check=True)
