"""The text and tables of an audit, which the terminal and the report page both display."""

from typing import NamedTuple

from fairenvs.report.elements import Table


class Content(NamedTuple):
    """An audit as text."""

    title: str
    findings: dict[str, str]  # by subject
    tables: list[Table]
    caveat: str


def format_people(count: float) -> str:
    """Format a number of people, with decimals only if it is small and fractional."""
    return f"{count:,.0f}" if count >= 1000 else f"{count:.4g}"


def format_ads_title(row_count: int, ad_count: int) -> str:
    """Return the title of a table that lists `row_count` of `ad_count` ads."""
    if row_count == ad_count:
        return "Ads by settlement score"
    return f"The {row_count:,} most skewed of {ad_count:,} ads (the CSV and JSON outputs have all)"
