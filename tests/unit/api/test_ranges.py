import random

import pytest

from rlplacement.api.ranges import format_ranges, parse_ranges


def numbers(text):
    return [number for run in parse_ranges(text) for number in run]


def test_ranges_are_inclusive_and_keep_their_order():
    assert numbers("8-9, 3 ,0 - 1") == [8, 9, 3, 0, 1]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is not a GPU number"),
        ("0-3,", "is not a GPU number"),
        ("-1", "is not a GPU number"),
        ("0-3:0-7", "is not a GPU number"),
        ("0-99999999", "is not a GPU number"),
        ("3-0", "3-0 runs backwards"),
        ("0-3,3", "GPU 3 is named twice"),
        ("5,20,0-9", "GPU 5 is named twice"),
    ],
)
def test_mistakes_are_named(text, problem):
    with pytest.raises(ValueError, match=problem):
        parse_ranges(text)


def test_formatting_joins_runs():
    assert format_ranges([0, 1, 2, 8, 5, 6]) == "0-2,8,5-6"


def test_formatted_ranges_parse_to_the_same_numbers():
    draw = random.Random(0)
    for _ in range(200):
        chosen = draw.sample(range(8), draw.randint(1, 8))
        assert numbers(format_ranges(chosen)) == chosen
