"""The output of `fairenvs list`."""

import inspect
from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from fairenvs.agents.base import ANY_MARKET
from fairenvs.agents.registry import REGISTERED_AGENTS, AgentFactory
from fairenvs.core.labels import escape_control_characters
from fairenvs.envs.registry import list_environments, list_markets
from fairenvs.harness.suite import describe_built_in_suites
from fairenvs.report.terminal.table import create_console


def print_catalog() -> None:
    """Print the suites, agents, markets and environments of all registered markets."""
    agents = [_describe_agent(name, f) for name in REGISTERED_AGENTS for f in REGISTERED_AGENTS.list_factories(name)]
    tables = [
        _build_table(["Suite", "Description"], describe_built_in_suites().items()),
        _build_table(["Agent", "Markets", "Access", "Description"], agents),
        _build_table(["Market", "Description"], [(market.name, market.description) for market in list_markets()]),
        _build_table(["Environment", "Description"], list_environments().items()),
    ]
    console = create_console()
    for table in tables:
        console.print(table, "")


def _describe_agent(name: str, factory: AgentFactory) -> list[str]:
    agent = getattr(factory, "func", factory)
    parameters = inspect.signature(factory).parameters.values()
    options = ", ".join(parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD)
    description = getattr(agent, "description", "").replace("`", "") + (f" Options: {options}." if options else "")
    markets = getattr(agent, "markets", ())
    if ANY_MARKET in markets:
        markets = "any"
    elif not isinstance(markets, str):
        markets = ", ".join(markets)
    access = getattr(agent, "access", "") + (", foresight" if getattr(agent, "foresight", False) else "")
    return [name, markets, access, description.strip()]


def _build_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, no_wrap=index == 0, overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    return table
