"""Expand the sweeps of a suite: those of `[[markets]]` tables, and those of agent options."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fairenvs.agents.base import Agent
from fairenvs.agents.spec import AgentSpec, parse_agent_spec, parse_option_value
from fairenvs.core.errors import InputError
from fairenvs.harness.suite_schema import Table
from fairenvs.harness.user_code import describe_value

MAX_AGENTS = 10_000


def expand_dotted_keys(table: Table) -> Table:
    """Nest keys such as `"sweep.point"` and `"sweep.kwargs.churn"`, as TOML does."""
    expanded = _nest_keys(table)
    if isinstance(expanded.get("sweep"), dict):
        expanded["sweep"] = _nest_keys(expanded["sweep"])
    return expanded


def _nest_keys(table: Table) -> Table:
    nested: Table = {}
    for key, value in table.items():
        head, dot, tail = str(key).partition(".")
        nested = _merge_tables(nested, {head: {tail: value} if dot else value})
    return nested


def _merge_tables(table: Table, changes: Table) -> Table:
    """Return `table` with the values of `changes`. Tables under the same key are merged too."""
    merged = dict(table)
    for key, value in changes.items():
        are_tables = isinstance(value, dict) and isinstance(table.get(key), dict)
        merged[key] = _merge_tables(table[key], value) if are_tables else value
    return merged


def apply_sweep(table: Table, swept: Table) -> Table:
    """Return `table` with one combination `swept` of its sweep. A swept value replaces the table's, even a table."""
    return _apply_combination(table, table.get("sweep", {}), swept)


def _apply_combination(table: Table, sweep: Table, swept: Table) -> Table:
    return table | {
        key: _apply_combination(table[key], sweep[key], value)
        if isinstance(sweep[key], dict) and isinstance(table.get(key), dict)
        else value
        for key, value in swept.items()
    }


def count_combinations(sweep: Any) -> int:
    """Return the number of settings that `sweep` expands to."""
    if isinstance(sweep, dict):
        return math.prod(map(count_combinations, sweep.values()))
    if not (isinstance(sweep, list) and sweep):
        raise InputError(f"sweep must give a list of values for each key, as in sweep.delay = [0, 10]; got {sweep!r}.")
    return len(sweep)


def iterate_combinations(sweep: Table) -> Iterator[Table]:
    """Yield each combination of the lists in `sweep`, with the same nesting. The last key varies fastest."""
    axes = [iterate_combinations(values) if isinstance(values, dict) else values for values in sweep.values()]
    return (dict(zip(sweep, values, strict=True)) for values in itertools.product(*axes))


@dataclass(frozen=True)
class SuiteAgent:
    """One of a suite's own agents. Its file is not read until `create_spec`."""

    label: str
    target: Any  # a spec string or an object
    options: Table = field(default_factory=dict)

    def create_spec(self, directory: Path) -> AgentSpec:
        """Return the agent's spec, with files relative to `directory`."""
        spec = parse_agent_spec(self.target, self.label, directory)
        return replace(spec, options=spec.options | self.options)


def expand_agents(entries: list[Any]) -> list[SuiteAgent]:
    """Return an agent for each spec in `entries`, and for each combination of the lists in each table."""
    return [
        agent for entry in entries for agent in _expand_entry(entry if isinstance(entry, dict) else {"name": entry})
    ]


def _expand_entry(entry: Table) -> list[SuiteAgent]:
    template = entry.get("label")
    axes = {key: value if isinstance(value, list) else [value] for key, value in entry.items() if key != "label"}
    if not axes.get("name") or not all(isinstance(name, str | Agent) or callable(name) for name in axes["name"]):
        raise InputError(f'Each agent must be a spec such as "blind", or a table with one as its name; got {entry!r}.')
    axes = {"name": axes["name"]} | axes
    if not 0 < (count := math.prod(map(len, axes.values()))) <= MAX_AGENTS:
        raise InputError(
            f"The agent table {axes['name'][0]!r} has {count:,} combinations; expected 1 to {MAX_AGENTS:,}."
        )
    if not (template is None or isinstance(template, str) or (isinstance(template, list) and len(template) == count)):
        raise InputError(f"label must be a string, or a list with one for each of {count} agents; got {template!r}.")
    agents = []
    for index, values in enumerate(iterate_combinations(axes)):
        texts = {key: _format_option(value) for key, value in values.items()}
        if template is None:
            label = ",".join(text if key == "name" else f"{key}={text}" for key, text in texts.items())
        elif isinstance(template, list):
            label = str(template[index])
        else:  # a swept option that the template omits is appended, so that labels differ
            label = template
            for key, text in texts.items():
                is_omitted = len(axes[key]) > 1 and f"{{{key}}}" not in template
                label = f"{label},{key}={text}" if is_omitted else label.replace(f"{{{key}}}", text)
        target = values.pop("name")
        options = {
            key.replace("-", "_"): parse_option_value(key, value) if isinstance(value, str) else value
            for key, value in values.items()
        }
        agents.append(SuiteAgent(label, target, options))
    return agents


def _format_option(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(describe_value(value))
