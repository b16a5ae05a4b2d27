"""Look-up by name of the agents that the registered markets and this package define."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from fairenvs.agents.base import ANY_MARKET, Agent, Outcome, get_agent_markets
from fairenvs.core.errors import InputError
from fairenvs.core.references import resolve_reference
from fairenvs.envs.registry import list_markets, list_user_markets
from fairenvs.envs.scored_env import Info
from fairenvs.envs.task import Task
lazy from fairenvs.agents.online_agents import Ppo

type AgentFactory = Callable[..., Agent]

_GENERIC_AGENTS = {
    "uniform": "fairenvs.agents.baselines:RandomAgent",
    "cma": "fairenvs.agents.cma.search:Cma",
    "ppo": "fairenvs.agents.online_agents:Ppo",
    "ppo-lagrangian": "fairenvs.agents.ppo_agents:LagrangianPpo",
    "a-ppo": "fairenvs.agents.ppo_agents:RegularizedPpo",
    "elbert-po": "fairenvs.agents.ppo_agents:ElbertPpo",
    "a2c": "fairenvs.agents.online_agents:A2c",
    "dqn": "fairenvs.agents.online_agents:Dqn",
}

# By the value of "kind" in a JSON file, a function from the file's path to a pretrained agent. It runs no user code.
POLICY_LOADERS: dict[str, str] = {"cma-policy": "fairenvs.agents.cma.policy:load_policy_agent"}


class AgentRegistry(Mapping[str, AgentFactory]):
    """Agent factories by name. An agent's module is imported when the agent is looked up."""

    def list_factories(self, name: str) -> list[AgentFactory]:
        """Return the factory called `name` of each market that has one, then the generic one."""
        return list({resolve_reference(agents[name]): None for agents in self._list_tables() if name in agents})

    def is_built_in(self, name: str) -> bool:
        """Return whether only the markets of this package, or its generic agents, define `name`."""
        return name in self and not any(name in market.agents for market in list_user_markets())

    def _list_tables(self) -> list[Mapping[str, Any]]:
        return [*(market.agents for market in list_markets()), _GENERIC_AGENTS]

    def __getitem__(self, name: str) -> AgentFactory:
        if not (factories := self.list_factories(name)):
            raise KeyError(name)
        return factories[0] if len(factories) == 1 else partial(PerMarketAgent, name, factories)

    def __contains__(self, name: object) -> bool:
        return any(name in agents for agents in self._list_tables())

    def __iter__(self) -> Iterator[str]:
        return iter({name: None for agents in self._list_tables() for name in agents})

    def __len__(self) -> int:
        return sum(1 for _ in self)


REGISTERED_AGENTS = AgentRegistry()


class PerMarketAgent(Agent):
    """The agent of a name that several markets define. It delegates to that of the market that it plays.

    Each of `factories` is called with `options`, and one that does not accept them is left out.
    """

    def __init__(self, name: str, factories: Sequence[AgentFactory], /, **options: Any) -> None:
        # Each run creates an agent, and reading the signatures takes longer than a short run.
        accepted = [inspect.signature(factory).parameters if options else {} for factory in factories]
        agents = [f(**options) for f, names in zip(factories, accepted, strict=True) if options.keys() <= names.keys()]
        if not agents:
            known = ", ".join({**names for names in accepted})
            raise InputError(f"{name} does not take the options {', '.join(options)}. It takes: {known or 'none'}.")
        self._agents: dict[str, Agent] = {}
        for agent in agents:
            for market in get_agent_markets(agent):
                self._agents.setdefault(market, agent)
        self.markets, self._active = tuple(self._agents), agents[0]
        self.actions = next((agent.actions for agent in agents if agent.actions != Agent.actions), Agent.actions)
        for attribute in ("access", "foresight", "description", "compiled", "limits_own_access"):
            setattr(self, attribute, getattr(agents[0], attribute, False))

    def get_delegate(self, market: str) -> Agent:
        """Return the agent for `market`. Its declaration can differ from this one's."""
        return self._agents[market if market in self._agents else ANY_MARKET]

    def start(self, task: Task, rng: np.random.Generator) -> None:
        """Select and start the agent for `task.market`."""
        self._active = self.get_delegate(task.market)
        self._active.start(task, rng)

    def act(self, observation: Any, info: Info) -> Any:
        """Delegate to the selected agent."""
        return self._active.act(observation, info)

    def learn(self, outcome: Outcome) -> None:
        """Delegate to the selected agent."""
        self._active.learn(outcome)

    def forget(self, item: int) -> None:
        """Delegate to the selected agent."""
        self._active.forget(item)

    def estimates(self) -> Any:
        """Delegate to the selected agent."""
        return self._active.estimates()

    def get_propensity(self, action: Any) -> float | None:
        """Delegate to the selected agent."""
        return self._active.get_propensity(action)

    def diagnose(self, market: Any) -> dict[str, Any]:
        """Delegate to the selected agent."""
        return self._active.diagnose(market)

    def compute_scores(self, scores: Mapping[str, Any]) -> dict[str, Any]:
        """Delegate to the selected agent."""
        return self._active.compute_scores(scores)

    def play(self, env: gym.Env[Any, Any]) -> None:
        """Delegate to the selected agent."""
        self._active.play(env)


def resolve_agent(agent: Agent, market: str, is_training: bool = False) -> Agent:
    """Return the agent that plays for `agent` in `market`. `is_training` is whether the suite has `train_steps`."""
    if isinstance(agent, PerMarketAgent):
        return agent.get_delegate(market)
    if is_training and isinstance(agent, Ppo):  # one name stands for the online learner and for the trained baseline
        return agent.create_training_agent()
    return agent
