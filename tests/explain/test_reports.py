"""Runs `explain` on logs composed after public reports."""

from pathlib import Path

import pytest
import yaml

from crosscard.explain import explain_logs

FILES = sorted((Path(__file__).parent / "reports").glob("*.yaml"))
REPORTS = [report for path in FILES for report in yaml.safe_load(path.read_text())]


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: report["source"].removeprefix("https://github.com/"))
def test_report(report):
    explanation = explain_logs({"": [report["log"]]})
    label = [] if report["finding"] == "none" else [report["finding"]]
    assert [found.id for found in explanation.findings] == report.get("gets", label)
    if "errors" in report:
        assert any(words in explanation.unexplained.error for words in report["errors"])
        assert explanation.unexplained.layer in [*report["layers"], "unknown"]
