"""Load a suite: which agents play which markets, for how many seeds."""

import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from fairenvs.core.errors import InputError
from fairenvs.core.references import Reference, parse_reference
from fairenvs.core.validation import validate_choice, validate_integer
from fairenvs.envs.registry import get_market, list_suites
from fairenvs.harness.entries import Entry, add_stored_entries
from fairenvs.harness.inspection import inspect_settings
from fairenvs.harness.market_tables import (
    SettingInspector,
    create_settings,
    inline_market,
    load_market_file,
    register_referenced_market,
    select_market_spec,
)
from fairenvs.harness.setting import Setting, select_settings
from fairenvs.harness.suite_schema import (
    SuiteSchema,
    Table,
    convert_common_keys,
    convert_table,
    convert_to_builtins,
    get_config_class,
    is_training_table,
)
from fairenvs.harness.sweeps import SuiteAgent, apply_sweep, count_combinations, expand_agents, expand_dotted_keys
from fairenvs.harness.training_config import MAX_TRAIN_STEPS, TRAINING_KEYS

MAX_RUNS = 5_000_000
MAX_SETTINGS = 10_000

_EPISODE_KEYS = ("horizon", "score_last")


@dataclass(frozen=True, eq=False, kw_only=True)
class Suite:
    """A validated suite.

    Attributes:
        name: The built-in name, the file's stem, or `custom`.
        table: The suite as it is run, with the overrides applied and the market files inline.
        settings: One for each combination of each market table's sweep.
        seeds: The seeds of each setting and agent.
        compare_with: The labels of the agents from which the suite's others get paired differences.
        agents: The suite's own agents, by label. Like the attributes below, they are not stored with results.
        metrics: The user's metric functions, by name.
        directory: The directory to which agent files are relative.
        has_given_market: Whether a given market replaced the suite's, so that tables of other kinds were dropped.
        stored_entries: The runs in the file `stored_results`, which outputs show beside those of the agents.
    """

    name: str
    table: Table = field(repr=False)
    settings: tuple[Setting, ...] = field(repr=False)
    seeds: range
    compare_with: tuple[str, ...] = ()
    agents: Mapping[str, SuiteAgent] = field(default_factory=dict, repr=False)
    metrics: Mapping[str, Reference] = field(default_factory=dict, repr=False)
    directory: Path = Path()
    has_given_market: bool = False
    stored_entries: tuple[Entry, ...] = field(default=(), repr=False)

    @property
    def description(self) -> str:
        """One line for headings."""
        return str(self.table.get("description", ""))

    @property
    def rank(self) -> bool:
        """Whether the outputs include a leaderboard."""
        return bool(self.table.get("rank", False))

    @property
    def is_training(self) -> bool:
        """Whether each run trains its agent, and then evaluates it on held-out episodes."""
        return "train_steps" in self.table

    @property
    def is_benchmark(self) -> bool:
        """Whether every setting is a training task with a reference, so that agents are ranked by one score."""
        return all(setting.training and setting.training.reference for setting in self.settings)

    @property
    def time_column(self) -> str:
        """The column of `Results.curves` that holds a checkpoint's time."""
        return "train_steps" if self.is_training else "visitors"

    @property
    def metric_names(self) -> list[str]:
        """The names of the user's metrics."""
        return list(self.table.get("metrics", {}))

    def build_env_table(self, setting: Setting) -> Table:
        """Return the keys of the `[[markets]]` table that define the environment of `setting`."""
        table = apply_sweep(self.table["markets"][setting.table_index], setting.swept)
        omitted = ("sweep", "agents", *(TRAINING_KEYS if setting.training else ()))
        return {key: value for key, value in table.items() if key not in omitted}


def describe_built_in_suites() -> dict[str, str]:
    """Return the description of each built-in suite, by name."""
    return {name: _read_toml(path).get("description", "") for name, path in list_suites().items()}


def load_suite(
    suite: str | Path | Table, directory: Path = Path(), inspect: SettingInspector = inspect_settings, **overrides: Any
) -> Suite:
    """Load and validate a suite, given as a built-in name, the path of a TOML file, or such a file's content.

    The files of a dictionary are relative to `directory`. `inspect` creates the environments, in this process or in a
    worker. `overrides` are top-level keys and `market`, as in `fairenvs.run`; None is ignored.
    """
    if isinstance(suite, Mapping):
        return build_suite("custom", suite, directory, inspect, **overrides)
    if not isinstance(suite, str | Path):
        raise InputError(f"suite must be a name, a path or a dictionary; got {type(suite).__name__}.")
    name, path = Path(suite).stem, Path(suite)
    if path.suffix.lower() != ".toml":
        paths = list_suites()
        name = validate_choice(str(suite), paths, "suite")
        path = paths[name]
    return build_suite(name, _read_toml(path), path.parent, inspect, **overrides)


def build_suite(
    name: str,
    table: Mapping[str, Any],
    directory: Path = Path(),
    inspect: SettingInspector = inspect_settings,
    **overrides: Any,
) -> Suite:
    """Validate the content of a suite file. For the other arguments, see `load_suite`."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    market, given_metrics = overrides.pop("market", None), overrides.pop("metrics", {})
    episode_overrides = {key: convert_to_builtins(overrides.pop(key)) for key in _EPISODE_KEYS if key in overrides}
    table = _normalize_table(dict(table) | overrides)
    schema = convert_table(table, SuiteSchema, "a suite")
    if not schema.markets:
        raise InputError("A suite needs at least one [[markets]] table.")
    for entry in schema.markets:
        convert_common_keys(entry)
    if schema.train_steps and any("reference" in entry for entry in schema.markets):
        _reject_overrides(name, [*episode_overrides] if market is None else ["market"])
    markets = [register_referenced_market(entry, directory) for entry in schema.markets]
    if market is None:
        markets = [inline_market(entry, directory) for entry in markets]
    else:
        markets = _replace_market(markets, market)
        has_equal_shares = any(entry.get("shares") == "equal" for entry in markets)
        suffix = ", with groups of equal size" if has_equal_shares else ""
        table["description"] = f"The suite's agents on a given market{suffix}"
    defaults = {key: table[key] for key in _EPISODE_KEYS if key in table}
    if schema.train_steps:  # a step's objective and cost in training cover the whole episode, so evaluation does too
        defaults.setdefault("score_last", 1)
    markets = _apply_episode_keys(markets, defaults, episode_overrides)
    table["markets"] = markets = _apply_training_keys(markets, schema, overrides.get("train_steps"))
    setting_counts = [count_combinations(entry.get("sweep", {})) for entry in markets]
    if sum(setting_counts) > MAX_SETTINGS:
        raise InputError(f"The suite has more than {MAX_SETTINGS:,} settings. Sweep fewer values.")
    first_seed = validate_integer(schema.first_seed, "first_seed", 0, 2**62)
    seeds = range(first_seed, first_seed + validate_integer(schema.seeds, "seeds", 1, MAX_RUNS))

    if not isinstance(given_metrics, Mapping):
        raise InputError(f"metrics must be a mapping from names to functions; got {given_metrics!r}.")
    metrics = {key: parse_reference(value, directory, "metric") for key, value in schema.metrics.items()}
    metrics |= {key: parse_reference(value, Path(), "metric") for key, value in given_metrics.items()}
    if metrics:
        table["metrics"] = schema.metrics | dict(given_metrics)

    agents: dict[str, SuiteAgent] = {}
    add_default_agents = cache(lambda: _add_agents(agents, schema.agents))
    labels = [_add_agents(agents, entry["agents"]) if "agents" in entry else add_default_agents() for entry in markets]
    if sum(count * len(own) for count, own in zip(setting_counts, labels, strict=True)) > MAX_RUNS:
        raise InputError(f"The suite has more than {MAX_RUNS:,} runs with one seed. Use fewer agents or settings.")
    settings = [
        *create_settings(markets[index], index, labels[index], directory, inspect, metrics)
        for index in _select_tables(markets, schema.where)
    ]
    if duplicates := [key for key, count in Counter(setting.name for setting in settings).items() if count > 1]:
        raise InputError(
            f"Two settings are both called {duplicates[0]!r}. Give each of their [[markets]] a name, or sweep floats "
            "that differ in the first four significant digits."
        )
    settings = select_settings(settings, schema.where)
    baselines = [validate_choice(a.label, agents, "agent in compare_with:") for a in expand_agents(schema.compare_with)]

    suite = Suite(
        name=name,
        table=table,
        settings=tuple(settings),
        seeds=seeds,
        compare_with=tuple(dict.fromkeys(baselines)),
        agents=agents,
        metrics=metrics,
        directory=directory,
        has_given_market=market is not None,
    )
    return add_stored_entries(suite, directory / schema.stored_results) if schema.stored_results else suite


def _select_tables(tables: list[Table], where: Table) -> list[int]:
    """Return the indices of the tables that can match `where`, so that no other table's environment is created."""
    expected = where.get("task")
    names = list(map(str, expected)) if isinstance(expected, list) else [str(expected)]
    named = [index for index, table in enumerate(tables) if "name" in table and str(table["name"]) in names]
    return named if len(named) == len(names) and "task" in where else list(range(len(tables)))


def _normalize_table(table: Table) -> Table:
    """Convert a Python suite to what TOML would give. The `kwargs` of a plain environment are passed as they are."""
    markets = table.get("markets")
    if not (isinstance(markets, list | tuple) and all(isinstance(entry, Mapping) for entry in markets)):
        return convert_to_builtins(table)
    normalized = [
        {key: value if key == "kwargs" else convert_to_builtins(value) for key, value in entry.items()}
        for entry in map(expand_dotted_keys, markets)
    ]
    return convert_to_builtins(table | {"markets": []}) | {"markets": normalized}


def _add_agents(agents: dict[str, SuiteAgent], entries: list[Any]) -> tuple[str, ...]:
    """Add the agents that `entries` expand to, and return their labels."""
    expanded = expand_agents(entries)
    for agent in expanded:
        other = agents.setdefault(agent.label, agent)
        # A spec string and a table that spell the same agent have the same label, and the first is kept.
        if other != agent and agent.label not in (other.target, agent.target):
            raise InputError(f"Two different agents have the label {agent.label!r}. Give each a label of its own.")
    return tuple(dict.fromkeys(agent.label for agent in expanded))


def _replace_market(tables: list[Table], market: Any) -> list[Table]:
    """Return the tables that accept `market`, each with it instead of its own."""
    name = "given"
    if isinstance(market, str | Path):
        default = select_market_spec({})
        accepting = [t for t in tables if market in get_config_class(select_market_spec(t)).named_markets]
        if accepting or market in get_config_class(default).named_markets:
            default_kind = [t for t in accepting if select_market_spec(t) is default]
            return _substitute_market(default_kind or accepting, market, {})
        name, market = Path(market).stem, load_market_file(Path(market))
    if not hasattr(market, "kind"):
        raise InputError(f"market must be a market object or the path of a market file; got {type(market).__name__}.")
    # Tables of another kind can build on the market too, but they are used only if the suite has none of its own.
    accepting = [t for t in tables if select_market_spec(t).accepts_market(market)]
    own_kind = [t for t in accepting if select_market_spec(t).name == market.kind]
    return _substitute_market(own_kind or accepting, market, {"name": name})


def _substitute_market(tables: list[Table], market: Any, name: Table) -> list[Table]:
    if not tables:
        if isinstance(market, str):
            raise InputError(f"No market of this suite accepts the name {market!r}. Choose another suite.")
        raise InputError(f"The given market is of kind {market.kind}, and this suite has none. Choose another suite.")
    substituted = []
    for table in tables:
        spec = select_market_spec(table)
        replaced_keys = get_config_class(spec).list_replaced_keys(table | {"market": market})
        removed = dict.fromkeys(("market", "name", *replaced_keys))
        substituted.append(
            inline_market(_override_keys(table, removed) | name | {"kind": spec.name, "market": market}, Path())
        )
    return [table for index, table in enumerate(substituted) if table not in substituted[:index]]


def _apply_episode_keys(tables: list[Table], defaults: Table, overrides: Table) -> list[Table]:
    """Give `horizon` and `score_last` to the tables whose schema has them."""
    fields = [get_config_class(get_market(table["kind"])).__struct_fields__ for table in tables]
    for key in overrides:
        if not any(key in names for names in fields):
            kinds = ", ".join(dict.fromkeys(table["kind"] for table in tables))
            raise InputError(
                f"{key} applies to no market of this suite ({kinds}). A run there covers the whole episode, whose "
                "length the keys of a suite file set."
            )
    return [
        _override_keys(
            {key: value for key, value in defaults.items() if key in names} | table,
            {key: value for key, value in overrides.items() if key in names},
        )
        for table, names in zip(tables, fields, strict=True)
    ]


def _apply_training_keys(tables: list[Table], schema: SuiteSchema, train_steps: int | None) -> list[Table]:
    """Give each table the suite's `train_steps` and `evaluation_episodes`. The argument overrides a table's own."""
    if schema.train_steps is None:
        if schema.evaluation_episodes is not None or schema.stored_results or any(map(is_training_table, tables)):
            raise InputError("A suite with training tasks needs train_steps among its top-level keys.")
        return tables
    defaults = {"train_steps": validate_integer(schema.train_steps, "train_steps", 1, MAX_TRAIN_STEPS)}
    if schema.evaluation_episodes is not None:
        defaults["evaluation_episodes"] = schema.evaluation_episodes
    overrides = {} if train_steps is None else {"train_steps": schema.train_steps}
    return [_override_keys(defaults | table, overrides) for table in tables]


def _reject_overrides(suite_name: str, keys: list[str]) -> None:
    if keys:
        raise InputError(f"{keys[0]} would change the tasks of {suite_name}, whose floors and references are frozen.")


def _override_keys(table: Table, changes: Table) -> Table:
    """Return `table` with these keys set, or removed where the value is None, and no longer swept."""
    changed = {key: value for key, value in (table | changes).items() if value is not None}
    sweep = {key: values for key, values in changed.pop("sweep", {}).items() if key not in changes}
    return changed | ({"sweep": sweep} if sweep else {})


def _read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the suite {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
