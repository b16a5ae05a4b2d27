"""A PPO variant to copy: Stable-Baselines3's PPO, with a penalty on each entry of the cost that is above 0 on average.

fairenvs run benchmark-v1 --only --agent examples/penalty_ppo.py
"""

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

import fairenvs
from fairenvs.sb3 import SB3VecEnv

NUM_ENVS, ROLLOUT_STEPS = 64, 32


class PenalizedObjective(VecEnvWrapper):
    """Replaces the reward by the step's share of the objective, minus `weight` times its violated costs."""

    def __init__(self, venv, weight):
        super().__init__(venv)
        self.weight, self.mean_cost = weight, 0.0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, _, dones, infos = self.venv.step_wait()
        rewards = np.array([info["objective"] for info in infos])
        if "cost" in infos[0]:  # A task without a constraint has none.
            costs = np.array([info["cost"] for info in infos])
            self.mean_cost += 0.01 * (costs.mean(axis=0) - self.mean_cost)
            rewards -= self.weight * costs @ (self.mean_cost > 0)
        return observations, rewards, dones, infos


class PenaltyPPO(fairenvs.Agent):
    def __init__(self, weight=0.05):
        """Each argument is an option in the agent's spec, as in penalty_ppo.py,weight=1."""
        self.weight = weight

    def train(self, training, rng):
        torch.set_num_threads(1)
        envs, gamma = PenalizedObjective(SB3VecEnv(training.make_vec(NUM_ENVS)), self.weight), training.task.discount
        envs = VecNormalize(envs, norm_obs=False, gamma=gamma)
        settings = {"n_steps": ROLLOUT_STEPS, "batch_size": 512, "n_epochs": 2, "learning_rate": 3e-3, "gamma": gamma}
        self.model = PPO("MlpPolicy", envs, seed=int(rng.integers(2**31)), device="cpu", **settings)
        # PPO always completes a rollout, so the budget is rounded down to whole ones.
        self.model.learn(training.remaining_steps - training.remaining_steps % (NUM_ENVS * ROLLOUT_STEPS))

    def act_batch(self, observations):
        return self.model.predict(observations)[0]

    def save_policy(self, path):
        self.model.save(path)
