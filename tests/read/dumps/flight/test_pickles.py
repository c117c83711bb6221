"""The two readers of pickles, and what neither may do."""

import contextlib
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstfault import InputError
from firstfault.read.dumps.flight.collection import FlightDumps
from firstfault.read.dumps.flight.plain_pickle import load_plain
from firstfault.read.dumps.flight.skimming import skimmed, without_gap
from firstfault.read.dumps.flight.trace import summarize
from firstfault.read.dumps.flight.unpickler import Unpickler
from tests.read.dumps.nccl_recorder import Recorder, one_absent
from tests.read.dumps.reading import read


@pytest.mark.parametrize(
    ("subgroup_calls", "queued", "can_skim"), [(0, 3, True), (5, 3, False), (0, 400, False)]
)
def test_skimming_gives_what_the_whole_dump_does(subgroup_calls, queued, can_skim):
    recorder = Recorder(0, 4, {"1": [0, 1]}).call(group="1", times=subgroup_calls)
    document = recorder.call(times=1500).call(done=False, times=queued).document()
    data = pickle.dumps(document, 4)
    assert bool(without_gap(pickle.loads(skimmed(data)))) == can_skim
    with contextlib.closing(Unpickler()) as unpickler:
        assert unpickler.trace(data) == summarize(document)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("steps", [5, 1500], ids=["small", "large"])
def test_nothing_in_a_pickle_is_run(tmp_path, steps):
    document = one_absent(steps=steps)[0].document() | {"more": Payload(str(tmp_path / "ran"))}
    (tmp_path / "trace_0").write_bytes(pickle.dumps(document))
    found = read(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert "nothing in it was run" in found.skipped[0].why


@pytest.mark.parametrize(
    "bomb",
    [b"\x80\x02]r\xff\xff\xff\x0f.", b"\x80\x02})" + b"\x85" * 400_000 + b"Ns."],
    ids=["a huge memo index", "a key nested beyond the C stack"],
)
def test_the_fast_reader_survives(bomb):
    unpickler = Unpickler()
    try:
        assert unpickler.trace(bomb) is None
        assert unpickler.trace(pickle.dumps(one_absent()[0].document())).world_size == 4
    finally:
        unpickler.close()


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.text(max_size=9)
    | st.just("é" * 300),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=20,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(PLAIN, st.integers(2, 5))
def test_plain_pickles_read_as_python_reads_them(value, protocol):
    assert load_plain(pickle.dumps([value, value], protocol)) == ([value, value], True)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 900), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_dump_is_read_or_refused(damage):
    data = bytearray(pickle.dumps(one_absent(steps=4)[0].document(), 2))
    for place, byte in damage:
        data[place % len(data)] = byte
    dumps = FlightDumps()
    with contextlib.suppress(InputError):
        dumps.add("rank_0", lambda: bytes(data))
    assert {each.rank for each in dumps.finish().positions} <= {0}
