"""Scores `explain` on logs composed after public reports."""

from pathlib import Path

import pytest
import yaml

from tests.explain.lines import ids

# These get no finding.
MISSED = {
    "design": set(),
    "held-out": {"intel/compute-runtime/issues/984"},
    "later": {"huggingface/trl/issues/3654", "intel/llm-scaler/issues/463"},
    "last": {"intel/ipex-llm/issues/12765"},
    "fifth": set(),
    "sixth": {"pytorch/pytorch/issues/2244"},
}


@pytest.mark.parametrize("name", MISSED)
def test_no_report_gets_a_wrong_cause(name):
    reports = yaml.safe_load((Path(__file__).parent / "reports" / f"{name}.yaml").read_text())
    labels = {report["source"].removeprefix("https://github.com/"): report for report in reports}
    expected = {
        source: [] if report["finding"] == "none" or source in MISSED[name] else [report["finding"]]
        for source, report in labels.items()
    }
    assert {source: ids(report["log"]) for source, report in labels.items()} == expected
