import pytest

from tests.vllm.xpu_host import placed, spawn, start_workers

pytestmark = pytest.mark.vllm

MASK = "ZE_AFFINITY_MASK"
MASKS = "CROSSCARD_WORKER_MASKS"


@pytest.mark.parametrize(
    ("cards", "parallel"),
    [("1,3", {"tensor_parallel_size": 2}), ("1,2,4,5", {"tensor_parallel_size": 2, "data_parallel_size": 2})],
)
def test_each_worker_is_born_under_its_own_mask_and_binds_index_0(cards, parallel):
    env = {MASK: "1", MASKS: cards}
    spawned = spawn(env, **parallel)
    born = [worker for engine in spawned["workers"] for worker in engine]
    assert [worker[MASK] for worker in born] == cards.split(",")
    assert spawned["front"] == "1"

    workers = start_workers(env, cards=6, worker_env=born, **parallel)
    assert workers == [placed(0, mask=card) for card in cards.split(",")]


def test_an_engine_that_is_its_own_worker_gets_its_card():
    env = {MASK: "2", MASKS: "2,3"}
    engines = spawn(env, data_parallel_size=2)["engines"]
    assert start_workers(env, worker_env=engines, data_parallel_size=2) == [placed(0, mask="2"), placed(0, mask="3")]


def test_unset_changes_nothing():
    assert spawn({MASK: "1,2", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}, tensor_parallel_size=2)["workers"] == [
        [{MASK: "1,2"}, {MASK: "1,2"}]
    ]


@pytest.mark.parametrize("cards", ["1", "1,1"])
@pytest.mark.parametrize("size", ["tensor_parallel_size", "data_parallel_size"])  # the first engine has its card
def test_too_few_cards_are_refused_before_anything_spawns(cards, size):
    refused = spawn({MASK: "1", MASKS: cards}, **{size: 2})
    assert refused["started"] == 0
    assert refused["error"].startswith(f"UsageError: {MASKS}={cards} names 1 card(s), and the server needs at least 2")


@pytest.mark.parametrize(("env", "count"), [({MASKS: "1"}, 4), ({MASKS: "9", MASK: "9"}, 0)])
def test_a_worker_that_does_not_see_just_its_card_says_so(env, count):
    [worker] = start_workers(env)
    assert f"should see only card {env[MASKS]} of {MASKS}, but sees {count} XPU card(s)" in worker["error"]
