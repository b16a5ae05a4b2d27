"""The result type of the analyses of users' files: the document that `--json` prints, with DataFrame views."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

lazy import pandas as pd

from fairenvs.fairness.criteria import CRITERIA
from fairenvs.report.elements import Element
from fairenvs.results.schema import Document, Estimate, Row
lazy from fairenvs.report.html.document import render_fragment
lazy from fairenvs.results.dataframes import build_dataframe

RATES = {criterion.rate: criterion.rate.replace("_", " ") for criterion in CRITERIA.values()} | {"ctr": "CTR"}
_HEADLINE_SCORES = ("reward_per_visit", "utility_percent", "settlement_score", "selection_rate_gap")


@dataclass(frozen=True, repr=False)
class Analysis(Document, ABC):
    """A row for each policy. The first is the baseline, and `analysis["uniform"]` is the row of that policy."""

    @property
    def notes(self) -> list[str]:
        """The caveats about the data and the method."""
        return self.results[0].diagnostics["notes"]

    def summary(self) -> pd.DataFrame:
        """Return a row per policy, with each score and its 95% interval as `<score>_low` and `<score>_high`."""
        return build_dataframe(self.results)

    def compare(self) -> pd.DataFrame:
        """Return each other policy's scores minus the baseline's, in the columns of `summary`."""
        return build_dataframe(self.comparisons)

    def to_json(self) -> str:
        """Return the document that `--json` prints."""
        return Document(self.results, self.comparisons, self.errors).to_json()

    def iterate_json_blocks(self) -> Iterator[str]:
        """Yield `to_json` in one block. An audit of ads, whose document can take gigabytes, yields many."""
        yield self.to_json()

    @abstractmethod
    def build_elements(self) -> list[Element]:
        """Return the tables and sentences that display the result."""

    def _repr_html_(self) -> str:
        return render_notebook_cell(self.build_elements(), self.notes)

    def __getitem__(self, agent: str) -> Row:
        return {row.agent: row for row in self.results}[agent]

    def __repr__(self) -> str:
        lines = [
            f"{row.agent}: "
            + ", ".join(f"{name} {row.scores[name].text(4)}" for name in _HEADLINE_SCORES if name in row.scores)
            for row in self.results
        ]
        return "\n".join([*lines, *self.notes])


def render_notebook_cell(elements: Sequence[Element], notes: Sequence[str]) -> str:
    """Return the HTML of `elements`, followed by `notes`. All text is escaped."""
    return render_fragment([*elements, *(f"Note: {note}" for note in notes)])


def replace_parameters_with_flags(message: str) -> str:
    """Rewrite the Python parameters that `message` has in backticks: `where='a=1'` becomes --where 'a=1'."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match[1], match[2]
        if value in (None, "True"):
            return f"--{name.replace('_', '-')}"
        return f"--{name.replace('_', '-')} " + re.sub(r"^'([\w-]+)'$", r"\1", value)

    # After a quote, the backticks belong to a name from the user's file.
    return re.sub(r"(?<!')`([a-z][a-z_]*)(?:=([^`]+))?`", format_flag, message)


def build_group_scores(groups: Sequence[str], columns: Mapping[str, Any]) -> dict[str, dict[str, Estimate]]:
    """Return the `groups` of a `Row`, without intervals. Each of `columns` is an array with a value for each group."""
    return {
        group: {name: Estimate(float(values[index])) for name, values in columns.items()}
        for index, group in enumerate(groups)
    }


def create_undefined_scores(row: Row) -> dict[str, Any]:
    """Return the `scores` and `groups` of `row` with every value undefined, for a failed or infeasible policy."""
    groups = {name: dict.fromkeys(scores, Estimate()) for name, scores in row.groups.items()}
    return {"scores": dict.fromkeys(row.scores, Estimate()), "groups": groups}
