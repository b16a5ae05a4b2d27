"""Training with Stable-Baselines3. It needs the extra `sb3`."""

from fairenvs.agents.sb3.callback import FairnessCallback
from fairenvs.agents.sb3.vec_env import SB3VecEnv

__all__ = ["FairnessCallback", "SB3VecEnv"]
