"""Scores `explain` on logs composed after public reports."""

from pathlib import Path

import pytest
import yaml

from tests.explain.lines import ids


@pytest.mark.parametrize("path", sorted((Path(__file__).parent / "reports").glob("*.yaml")), ids=lambda path: path.stem)
def test_no_report_gets_a_wrong_cause(path):
    reports = yaml.safe_load(path.read_text())
    expected = {
        report["source"]: [] if report["finding"] == "none" or report.get("missed") else [report["finding"]]
        for report in reports
    }
    assert {report["source"]: ids(report["log"]) for report in reports} == expected
