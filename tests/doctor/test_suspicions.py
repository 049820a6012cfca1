import pytest

from crosscard.cards import Card, sysfs
from crosscard.doctor import suspicions


@pytest.mark.parametrize(
    ("build", "kernel", "count", "suspect"),
    [
        (35563, "6.17.0", 2, False),
        (36015, "6.17.0", 2, True),
        (38308, "7.0.9-arch1", 2, True),
        (38646, "6.17.0", 2, False),
        (38308, "7.1.0-rc1", 2, False),
        (38308, "6.17.0", 1, False),
    ],
)
def test_suspect_pairs_of_driver_and_kernel(build, kernel, count, suspect):
    cards = [Card(n, "B580", f"u{n}", driver_build=str(build)) for n in range(count)]
    assert bool(suspicions.suspect_driver(cards, kernel)) == suspect


@pytest.mark.parametrize(
    ("scope", "capabilities", "denied"), [(0, "0", False), (1, "0", True), (1, "80000", False), (3, "80000", True)]
)
def test_ptrace_permission(tmp_path, monkeypatch, scope, capabilities, denied):
    (tmp_path / "scope").write_text(f"{scope}\n")
    (tmp_path / "status").write_text(f"CapEff:\t{capabilities:0>16}\n")
    monkeypatch.setattr(suspicions, "PTRACE_SCOPE", tmp_path / "scope")
    monkeypatch.setattr(suspicions, "OWN_STATUS", tmp_path / "status")
    monkeypatch.setattr(sysfs, "DRI", tmp_path / "none")
    evidence = [line for found in suspicions.ipc_exchange({}) for line in found.evidence]
    if any("is blocked" in line for line in evidence):
        pytest.skip("this sandbox blocks pidfd_getfd")
    assert bool(evidence) == denied


def test_missing_by_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "DRI", tmp_path)
    env = {"CCL_ZE_IPC_EXCHANGE": "drmfd"}
    assert "by-path is missing" in suspicions.ipc_exchange(env)[0].evidence[0]
    (tmp_path / "by-path").mkdir()
    assert suspicions.ipc_exchange(env) == []


def test_a_system_oneapi_shadows_the_wheel_only_when_it_comes_first_and_differs(tmp_path):
    for folder, content in (("wheel", "2026.0"), ("same", "2026.0"), ("oneapi", "2025.1.1")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "libur_loader.so.0").write_text(content)

    def shadowed(*folders):
        path = ":".join(str(tmp_path / folder) for folder in folders)
        return [found.id for found in suspicions.shadowed_runtime(str(tmp_path / "wheel"), {"LD_LIBRARY_PATH": path})]

    assert shadowed("missing", "oneapi", "wheel") == ["runtime-lib-clash"]
    assert shadowed("wheel", "oneapi") == shadowed("same") == shadowed() == []
