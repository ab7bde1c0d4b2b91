import json

import pytest

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack
from rlplacement.api.published import Published, PublishedNode, decode_nodes, encode_nodes, read_published

VALUE = Published(name="grpo", uid="u", sequence=3, ready=True, reason="Reserved", observed_generation=2)
NODE = PublishedNode("pod", "ab12", "10.0.0.1", ("z", None), 4, False, ("host-id", "node"))


def raw(**fields):
    return json.dumps(VALUE.model_dump(mode="json") | fields).encode()


def test_fields_that_a_later_operator_adds_are_ignored():
    assert read_published(raw(later=1)) == VALUE
    assert decode_nodes(pack([[*NODE, "later"]])) == decode_nodes(encode_nodes([NODE])) == (NODE,)


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(UnreadableFormat, match="format 2; upgrade"):
        read_published(raw(format=2))


@pytest.mark.parametrize("data", [b"", b"[]", b"{}", b"null", b"\x80abc", raw(sequence="x")])
def test_a_damaged_value_is_unreadable(data):
    with pytest.raises(UnreadableFormat):
        read_published(data)


@pytest.mark.parametrize("rows", [1, [["pod"]], [[*NODE[:6], []]]])
def test_damaged_nodes_are_unreadable(rows):
    with pytest.raises(UnreadableFormat):
        decode_nodes(pack(rows))


@pytest.mark.parametrize(("full", "expected"), [({"scale": {}}, {"scale": {}}), (None, {"part": 1})])
def test_a_stored_value_with_two_specs_opens_with_the_whole_one(full, expected):
    assert read_published(raw(spec={"part": 1}, full_spec=full)).spec == expected
