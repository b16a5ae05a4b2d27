"""Train PPO on the default `FairnessReward`, and compare it with the exact rules and the exact mixture.

The hyperparameters are those of examples/ppo_fairness_reward.py. The reward's constants were chosen on other seeds.
"""

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from stable_baselines3.common.vec_env import VecNormalize

import fairenvs
from fairenvs.fairness.criteria import CRITERIA
from fairenvs.sb3 import SB3VecEnv
from fairenvs.wrappers import FairnessReward

create_model = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ppo_fairness_reward.py"))["create_model"]

FEATURING, ADS = "YahooFeaturing-v0", "PowerLawAdAuction-v0"
SCENARIOS = {"C": {"scenario": "C"}, "B": {"scenario": "B", "point": 1}}
CASES = [*(f"{scenario}:{criterion}" for scenario in SCENARIOS for criterion in CRITERIA), "featuring"]
STEP_COUNT = 100_000
AUDIENCE_SEEDS = range(10_000, 10_100)
MIN_GAIN, MIN_UTILITY = 0.75, 0.75


def train_model(env_id: str, options: dict[str, Any], fairness: str | None, seed: int, normalize: bool) -> Any:
    """Train on 8 sub-environments."""
    vec_env = SB3VecEnv(FairnessReward(gym.make_vec(env_id, 8, **options), fairness))
    return create_model(VecNormalize(vec_env, norm_reward=False) if normalize else vec_env, seed).learn(STEP_COUNT)


def score_rule(name: str, options: dict[str, Any]) -> pd.Series:
    """Return a built-in agent's mean scores over the audiences."""
    agent = fairenvs.make_agent(name)
    env = gym.make(ADS, access=agent.access, actions=agent.actions, **options)
    return pd.DataFrame([fairenvs.play(agent, env, seed) for seed in AUDIENCE_SEEDS], dtype=float).mean()


def score_model(model: Any, options: dict[str, Any]) -> pd.Series:
    """Return a model's mean scores over the same audiences, with sampled actions."""
    envs, normalizer = gym.make_vec(ADS, len(AUDIENCE_SEEDS), **options), model.get_vec_normalize_env()
    observations, _ = envs.reset(seed=AUDIENCE_SEEDS.start)
    for _ in range(envs.task.horizon):
        observations, *_ = envs.step(
            model.predict(normalizer.normalize_obs(observations) if normalizer else observations)[0]
        )
    return pd.DataFrame(envs.scores()).mean()


def run_ad_case(scenario: str, criterion: str, seeds: list[int], normalize: bool) -> bool:
    """Print one row, and return whether the median over `seeds` meets both targets."""
    options, gap_name = SCENARIOS[scenario], CRITERIA[criterion].gap
    never, unconstrained, exact = (score_rule(name, options) for name in ("never", "unconstrained", criterion))
    max_gap = unconstrained[gap_name] / 2 if unconstrained[gap_name] > 0.1 else unconstrained[gap_name] + 0.02
    scores = [score_model(train_model(ADS, options, criterion, seed, normalize), options) for seed in seeds]
    gains = [(row["reward"] - never["reward"]) / (exact["reward"] - never["reward"]) for row in scores]
    gaps = [row[gap_name] for row in scores]
    is_met = bool(np.median(gains) >= MIN_GAIN and np.median(gaps) <= max_gap)
    cells = [scenario, f"`{criterion}`", ", ".join(f"{gain:.0%}" for gain in gains), f"{unconstrained[gap_name]:.3f}"]
    cells += [", ".join(f"{gap:.3f}" for gap in gaps), f"{max_gap:.3f}", "met" if is_met else "MISSED"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return is_met


def run_featuring_case(seeds: list[int]) -> bool:
    """Print the minimum utility of each trained group-blind mixture, and return whether the median meets the target."""
    utilities, minima = gym.make(FEATURING).market.utilities, []
    for seed in seeds:
        policy = train_model(FEATURING, {"access": "feedback"}, None, seed, normalize=False).policy
        mixture = policy.get_distribution(torch.zeros(1)).distribution.probs.detach().numpy()[0]
        minima.append((utilities @ mixture).min())
    is_met = bool(np.median(minima) >= MIN_UTILITY)
    best = (utilities @ fairenvs.fair_mix(utilities, "egalitarian")).min()
    values = ", ".join(f"{value:.3f}" for value in minima)
    print(f"\nFeaturing, minimum utility: {values}; exact {best:.3f}; {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def main() -> int:
    """Run the selected cases, and return 1 if one misses its target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3], metavar="SEED", help="by default 1 2 3")
    parser.add_argument("--case", action="append", choices=CASES, help="by default all")
    parser.add_argument("--normalize", action="store_true", help="train the ad models under VecNormalize")
    arguments = parser.parse_args()
    torch.distributions.Distribution.set_default_validate_args(False)  # faster, with the same results
    print("| Scenario | Criterion | Share of the exact rule's gain | Unconstrained gap | Gap | Limit | Target |")
    print("|---" * 7 + "|")
    verdicts = [
        run_featuring_case(arguments.seeds)
        if case == "featuring"
        else run_ad_case(*case.split(":"), arguments.seeds, arguments.normalize)
        for case in arguments.case or CASES
    ]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
