from decimal import Decimal

import pytest

from rlplacement.api.quantity import parse_quantity


@pytest.mark.parametrize(
    ("value", "amount"),
    [
        (2, 2),
        (0.1, "0.1"),
        (1e-05, "0.00001"),
        ("1", 1),
        ("+.5", "0.5"),
        ("5.", 5),
        ("-1", -1),
        ("500m", "0.5"),
        ("250u", "0.00025"),
        ("100n", "0.0000001"),
        ("3k", 3000),
        ("64G", 64 * 10**9),
        ("64Gi", 64 * 2**30),
        ("1.5Ki", 1536),
        ("2E", 2 * 10**18),
        ("2Ei", 2**61),
        ("2E3", 2000),
        ("12e-1", "1.2"),
    ],
)
def test_quantities_are_exact(value, amount):
    assert parse_quantity(value) == Decimal(amount)


@pytest.mark.parametrize(
    "value",
    [
        "",
        ".",
        "Gi",
        "64GB",
        "64gi",
        "1K",
        "1 Gi",
        "1\n",
        "1e999",
        "1e3Gi",
        "١",
        "9" * 100,
        float("nan"),
        float("inf"),
    ],
)
def test_other_text_is_refused(value):
    with pytest.raises(ValueError, match="is not a quantity"):
        parse_quantity(value)


@pytest.mark.parametrize("value", [True, None, [1], {}])
def test_other_types_are_refused(value):
    with pytest.raises(ValueError, match="expected a quantity"):
        parse_quantity(value)
