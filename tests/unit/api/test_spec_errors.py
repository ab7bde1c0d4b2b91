import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import parse_spec


def spec(component=None, **fields):
    return {"clusterRef": {"name": "ray"}, "components": [{"name": "train", **(component or {})}], **fields}


@pytest.mark.parametrize(
    ("data", "path", "words"),
    [
        (spec(stratgy="Colocate"), "spec.stratgy", "did you mean 'strategy'?"),
        (spec(strategy="colocate"), "spec.strategy", "did you mean 'Colocate'?"),
        (spec(strategy="Fast"), "spec.strategy", "one of: Disaggregate, Colocate, Manual, RayDefault"),
        (spec(max_workers_per_host=2), "spec.max_workers_per_host", "'maxWorkersPerHost'"),
        (spec({"replica": 2}), "spec.components[0].replica", "'replicas'"),
        (spec({"gpus": 1}), "spec.components[0].gpus", "'resources.gpu'"),
        (spec({"layout": "Single"}), "spec.components[0].layout", "belongs one level up, in spec"),
        (spec({"resources": {"nvidia.com/gpu": 1}}), "spec.components[0].resources.nvidia.com/gpu", "'gpu'"),
        (
            spec({"segments": [{"size": 1, "requried": "host"}]}),
            "spec.components[0].segments[0].requried",
            "'required'",
        ),
        (spec({"workers": "4"}), "spec.components[0].workers", "remove the quotes"),
        (spec({"workers": 2.5}), "spec.components[0].workers", "a whole number, not 2.5"),
        (spec({"workers": True}), "spec.components[0].workers", "a whole number, not true"),
        (spec({"workers": 0}), "spec.components[0].workers", "at least 1, not 0"),
        (spec({"name": False}), "spec.components[0].name", "put it in quotes"),
        (spec({"topology": "rack"}), "spec.components[0].topology", "a mapping, not the text 'rack'"),
        (spec({"resources": {"memory": "64GB"}}), "spec.components[0].resources.memory", "not a quantity"),
        (spec(topology={"maxHostsPer": {"Rack": 2}}), "spec.topology.maxHostsPer.Rack", "lower-case"),
        (spec(components=[]), "spec.components", "must not be empty"),
        (spec(components=[None]), "spec.components[0]", "a mapping, not null"),
        (spec(clusterRef=None), "spec.clusterRef", "is required"),
        ([], "spec", "a mapping, not a list"),
    ],
)
def test_an_error_names_the_field_and_the_way_out(data, path, words):
    with pytest.raises(InvalidSpec) as caught:
        parse_spec(data)
    assert caught.value.path == path
    assert words in caught.value.problem
    assert "also" not in caught.value.problem


def test_a_mistyped_field_is_not_also_missing():
    with pytest.raises(InvalidSpec) as caught:
        parse_spec({"clusterRef": {"name": "ray"}, "componets": []})
    assert str(caught.value) == "spec.componets: unknown field; did you mean 'components'?"


def test_further_mistakes_follow_up_to_a_limit():
    with pytest.raises(InvalidSpec, match=r"also spec.components\[4\].workers: [^;]*; and 3 more$"):
        parse_spec(spec(components=[{"name": f"c{number}", "workers": 0} for number in range(8)]))


def test_nulls_and_whole_floats_are_read_as_the_api_server_reads_them():
    assert parse_spec(spec({"workers": 4.0, "segments": None}, strategy=None)) == parse_spec(
        spec({"workers": 4})
    )
