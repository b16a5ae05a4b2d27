import os
import subprocess
import sys

import pytest

from fairenvs.analysis.result import replace_parameters_with_flags


def test_audit_prints_names_that_output_encoding_lacks(tmp_path):
    (tmp_path / "ads.csv").write_text("group,views\nkobiety ż,700\nmężczyźni,300\nother,5\n", "utf-8")
    command = [sys.executable, "-m", "fairenvs", "audit", "ads.csv", "--group", "group", "--impressions", "views"]
    command += ["--eligible", "kobiety ż=0.5", "--eligible", "mężczyźni=0.5", "--exclude-group", "other"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=120)
    assert process.returncode == 0, process.stderr
    assert rb"kobiety \u017c" in process.stdout and b"20.0%" in process.stdout


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Give `eligible_column`.", "Give --eligible-column."),
        ("`clicks_for_all=True` or `encoding='latin-1'`", "--clicks-for-all or --encoding latin-1"),
        ("`where='group!=All ages'`", "--where 'group!=All ages'"),
    ],
)
def test_parameters_in_message_become_flags(message, expected):
    assert replace_parameters_with_flags(message) == expected
