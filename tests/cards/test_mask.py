import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosscard.cards import Card
from crosscard.cards.mask import read_mask
from crosscard.cards.nvidia import read_visible
from crosscard.cards.selector import read_selector

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
NVIDIA = [Card(n, "H100", uuid, device="cuda") for n, uuid in enumerate(["GPU-aa11", "GPU-aa22", "GPU-bb33"])]


def soup(*words):
    piece = st.sampled_from([*words, *"0123,,. -", "9" * 5000, "\u0663", "\u00b2", "\n"]) | st.text(max_size=2)
    return st.lists(piece, max_size=8).map("".join)


@pytest.mark.parametrize(
    ("value", "shown", "warning"),
    [
        (None, range(10), None),
        ("default", range(10), None),
        ("0, 1", [0, 1], None),
        ("0,", [0], None),
        ("", range(10), "shows every card"),
        ("1,0", [0, 1], "never reorders"),
        ("0,0", [0], "repeats"),
        ("1-3", [1], "'1-3' is read as 1"),
        ("010", [8], "read as 8"),
        ("08", [0], "read as 0"),
        ("0x1", [1], "read as 1"),
        ("4294967297", [1], "read as 1"),
        ("0 1", [0], "read as 0"),
        ("-1", [], "skipped"),
        ("2,10", [2], "'10' is skipped"),
        ("0.1", [], "only ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE"),
    ],
)
def test_mask(value, shown, warning):
    reading = read_mask(value, [1] * 10, composite=False)
    assert reading.shown == tuple((number, None) for number in shown)
    assert warning in reading.warnings[0] if warning else not reading.warnings


@pytest.mark.parametrize("value", ["all", "GPU-1", "0,,1", '"0"', " ", "0.x", "0.0.0", "9" * 30])
def test_masks_that_the_runtime_cannot_parse(value):
    assert read_mask(value, [1, 1], composite=True).fatal


@pytest.mark.parametrize(
    ("value", "shown"),
    [("0.1", [(0, 1)]), ("0.0,0.1", [(0, None)]), ("0.2", []), ("1.0", [(1, None)]), ("0.1,1", [(0, 1), (1, None)])],
)
def test_composite_masks_name_tiles(value, shown):
    assert list(read_mask(value, [2, 1], composite=True).shown) == shown


@pytest.mark.parametrize(
    ("value", "shown", "warning"),
    [
        ("level_zero:gpu", [0, 1, 2], None),
        ("LEVEL_ZERO:*", [0, 1, 2], None),
        ("opencl:*;level_zero:2", [2], None),
        ("*:gpu;!level_zero:1", [0, 2], None),
        ("!level_zero:0", [1, 2], None),
        ("!opencl:*", [0, 1, 2], None),
        ("level_zero:2,0", [0, 2], "ascending"),
        ("level_zero:3", [], "count the 3 card(s) the mask left"),
        ("level_zero:1-2", [1], "read as 1"),
        ("opencl:gpu", [], "no Level Zero GPU"),
        ("level_zero:cpu", [], "no Level Zero GPU"),
        ("", [0, 1, 2], "empty"),
    ],
)
def test_selector(value, shown, warning):
    reading = read_selector(value, [1, 1, 1])
    assert reading.shown == tuple((position, None) for position in shown)
    assert warning in reading.warnings[0] if warning else not reading.warnings


@pytest.mark.parametrize(
    "value",
    ["level_zero:gpu:2", "level_zero", "level_zero:", "0", "xpu:0", "!*:0;*:1", "*:gpu.0", "*:*.1", "*:0.", "*:a"],
)
def test_selectors_that_the_runtime_refuses(value):
    assert read_selector(value, [1, 1]).fatal


def test_selector_names_tiles():
    assert read_selector("level_zero:*.*", [2]).shown == ((0, 0), (0, 1))
    assert read_selector("level_zero:0.*;!level_zero:0.0", [2]).shown == ((0, 1),)


@pytest.mark.parametrize(
    ("value", "shown", "warning"),
    [
        (None, [0, 1, 2], None),
        ("2, 0", [2, 0], None),
        ("", [], None),
        ("-1", [], None),
        ("GPU-bb33,GPU-aa1", [2, 0], None),
        ("GPU-aa", [], "does not name one"),
        ("1,-1,2", [1], "ends before it"),
        ("0,3,1", [0], "ends before it"),
        ("0-2", [0], "read as 0"),
        ("1,1", [], "hides them all"),
        ("all", [], "does not name one"),
    ],
)
def test_cuda_visible_devices(value, shown, warning):
    cards, warnings = read_visible(value, NVIDIA)
    assert [card.card for card in cards] == shown
    assert warning in warnings[0] if warning else not warnings


@seeded
@given(soup("0x", "08", "default"), st.lists(st.integers(1, 4), max_size=4), st.booleans())
def test_any_mask_reads_as_a_plain_one_that_draws_no_warning(value, tiles, composite):
    reading = read_mask(value, tiles, composite)
    assert reading.warnings or reading.shown or not tiles
    if plain := ",".join(str(number) if tile is None else f"{number}.{tile}" for number, tile in reading.shown):
        again = read_mask(plain, tiles, composite)
        assert (again.shown, again.warnings) == (reading.shown, ())


@seeded
@given(soup("level_zero:", "level_zero:", "*:", "!", ";", ":", "*", "gpu"), st.lists(st.integers(1, 2), max_size=4))
def test_any_selector_reads_as_a_plain_one_that_draws_no_warning(value, tiles):
    reading = read_selector(value, tiles)
    assert reading.warnings or reading.shown or not tiles
    if plain := ",".join(str(at) if tile is None else f"{at}.{tile}" for at, tile in reading.shown):
        again = read_selector(f"level_zero:{plain}", tiles)
        assert (again.shown, again.warnings) == (reading.shown, ())


@seeded
@given(soup("GPU-", "GPU-aa", "GPU-bb", "MIG-"))
def test_any_cuda_mask_shows_each_card_at_most_once_or_says_why_none(value):
    cards, warnings = read_visible(value, NVIDIA)
    assert len(set(cards)) == len(cards)
    assert cards or warnings or value.strip() in ("", "-1")


@seeded
@given(st.lists(st.sampled_from(["0", "1", "2", " 1", "1gpu", "-1", "x", "0-2"]), max_size=4).map(",".join))
def test_cuda_masks_of_numbers_are_read_as_torch_reads_them(value):
    import torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert [card.card for card in read_visible(value, NVIDIA)[0]] == torch.cuda._parse_visible_devices()
