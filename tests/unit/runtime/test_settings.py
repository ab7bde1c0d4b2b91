import pytest

from rlplacement.runtime.settings import Settings


def test_variables_are_read_and_the_rest_has_defaults():
    settings = Settings.from_environment(
        {
            "RLPLACEMENT_LEVELS": '[{"name": "rack", "nodeLabels": ["example.com/rack"]}]',
            "RLPLACEMENT_NAMESPACES": '["a", "b"]',
            "RLPLACEMENT_EXCLUDED_NAMESPACES": '["b"]',
            "RLPLACEMENT_STEERING": "false",
        }
    )
    assert (settings.level_names, settings.steering, settings.poll_interval_seconds) == (("rack",), False, 5)
    assert [settings.serves(namespace) for namespace in "abc"] == [True, False, False]


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("RLPLACEMENT_LEVELS", '[{"name": "host", "nodeLabels": ["a"]}]'),
        ("RLPLACEMENT_LEVELS", '["rack"]'),
        ("RLPLACEMENT_NAMESPACES", "a,b"),
        ("RLPLACEMENT_POLL_INTERVAL_SECONDS", "0"),
        ("RLPLACEMENT_LOG_LEVEL", "loud"),
    ],
)
def test_a_bad_value_names_its_variable(variable, text):
    with pytest.raises(ValueError, match=variable):
        Settings.from_environment({variable: text})
