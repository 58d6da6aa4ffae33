import argparse
import collections
import os
import pickle
import pickletools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxtrn.errors import InputError
from maxtrn.storage.pickles import StandIn, read_pickle

VALUE = {"a": [1, 2.5, None, ("x", b"\xff\x00", b"")], b"key": 2**70, (1, 2): {"nested": True}}


@pytest.mark.parametrize("protocol", range(2, 6))
def test_plain_values_and_stand_ins(protocol):
    data = pickle.dumps([VALUE, argparse.Namespace(size=3), collections.OrderedDict(b=1, a=2)], protocol)
    plain, namespace, ordered = read_pickle(data, "file", ["argparse.*"])
    assert plain == VALUE
    assert isinstance(namespace, StandIn)
    assert (namespace.name, namespace.state) == ("argparse.Namespace", {"size": 3})
    assert list(ordered.items()) == [("b", 1), ("a", 2)]


def test_an_object_is_refused_or_inert_and_never_called(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match=r"file names the Python object 'posix\.mkdir'"):
        read_pickle(pickle.dumps(Maker()), "file", ["argparse.*"])
    assert read_pickle(pickle.dumps(Maker()), "file", ["posix.*"]).arguments == (str(tmp_path / "made"),)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02})" + b"2\x86" * 80 + b"Ns.",  # A key of 2 ** 80 tuples.
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",
        b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b".",
        b"\x80\x02c_codecs\nencode\n}X\x01\x00\x00\x00aNsb.",  # Sets an attribute of one of our functions.
    ],
    ids=["wide", "deep", "long", "state"],
)
def test_what_would_cost_much_or_change_us_is_refused(data):
    with pytest.raises(InputError, match="damaged or cut short"):
        read_pickle(data, "file")


@given(st.data())
def test_damage_gives_a_value_or_one_message(data):
    damaged = bytearray(pickletools.optimize(pickle.dumps([VALUE, argparse.Namespace(size=3)], 2)))
    with pytest.raises(InputError, match="cut short"):
        read_pickle(bytes(damaged[: data.draw(st.integers(0, len(damaged) - 1))]), "file", ["argparse.*"])
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        read_pickle(bytes(damaged), "file", ["argparse.*"])
    except InputError as error:
        assert str(error).startswith("file ")
