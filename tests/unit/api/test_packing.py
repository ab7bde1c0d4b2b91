import base64
import zlib

import pytest

from rlplacement.api import packing
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack, unpack


def test_any_text_comes_back_and_none_of_it_shows():
    value = {"name": "$(true) 'é' \ud800\n", "numbers": [1, 0.1, None]}
    assert unpack(pack(value)) == value
    assert set(pack(value)).isdisjoint("$('\" \n")


@pytest.mark.parametrize("content", [b"{", b"\xff", b"[" * 100_000], ids=["cut", "binary", "deep"])
def test_content_that_is_not_json_is_unreadable(content):
    with pytest.raises(UnreadableFormat):
        unpack(base64.b64encode(zlib.compress(content)).decode())


def test_a_changed_byte_is_noticed():
    data = bytearray(base64.b64decode(pack(list(range(100)))))
    data[len(data) // 2] ^= 1
    with pytest.raises(UnreadableFormat):
        unpack(base64.b64encode(data).decode())


def test_unpacking_is_bounded(monkeypatch):
    monkeypatch.setattr(packing, "_MAX_UNPACKED", 1000)
    with pytest.raises(UnreadableFormat, match="too large"):
        unpack(pack("x" * 2000))
