"""Whatever arrives, from whomever, is a whole message or is ignored."""

import base64
import os
import socket
import sys
import zlib
from contextlib import ExitStack, closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstfault.check.job_python import JobPython
from firstfault.check.peers import probes
from firstfault.check.peers.mail import Mail, StoreLostError
from firstfault.check.peers.messages import Letter, Order, Target, pack, unpack
from tests.check.samples import member
from tests.needs import need_module

KEYS = st.sampled_from(["sender", "profile", "report", "host", "machine", "seat", "probes", "x"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=12
)


def test_a_profile_arrives_as_it_was_sent():
    letter = Letter(3, member(1, traits={"torch": "2.6.0"}))
    assert unpack(Letter, pack(letter)) == letter


@settings(derandomize=True, deadline=None)
@given(st.one_of(JSON.map(pack), st.text()))
def test_anything_else_raises_nothing(text):
    letter = unpack(Letter, text)
    assert letter is None or type(letter.sender) is int


def test_a_message_that_swells_without_end_is_dropped():
    swollen = b'{"sender": 1, "x": "' + b"0" * (64 << 20) + b'"}'
    assert unpack(Letter, base64.b64encode(zlib.compress(swollen, 1)).decode()) is None


@pytest.mark.slow
def test_mail_in_a_real_store():
    need_module("torch")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with closing(JobPython([sys.executable], os.environ)) as python:
        python.load(100)
        server, client = python.fork(), python.fork()
        server.call("host", port, 30, seconds=30)
        client.call("connect", "127.0.0.1", port, 30, seconds=30)
        reader, writer = Mail(server, 30), Mail(client, 30)
        long = Order("wait", progress=os.urandom(4000).hex())
        unfinished = writer.count("box", 1)
        writer.post("box", {"kind": "no such order"})
        writer.count(f"box/{writer.count('box', 1)}", 3)  # three pieces that never come
        writer.post("box", long)
        assert reader.collect("box", Order) == [long]
        writer.write(f"box/{unfinished}", Order("stop"))
        assert reader.collect("box", Order) == [Order("stop")]
        assert reader.collect("box", Order) == []
        python.end(server)
        with pytest.raises(StoreLostError):
            writer.count("box")


def test_the_responder_answers_its_peers_among_any_number_of_strays():
    with closing(probes.Responder()) as responder, ExitStack() as strays:
        for number in range(probes.MOST_CONNECTIONS + 20):
            stray = strays.enter_context(socket.create_connection(("127.0.0.1", responder.port)))
            stray.sendall(b"\xff" * (number % 3) * 15)
        target = Target("127.0.0.1", responder.port, responder.token)
        assert probes.connect(target, 30).result == probes.send_large(target, 30).result == "ok"
        assert probes.connect(target._replace(token="0" * 16), 30).result == "stranger"
    assert probes.connect(target, 30).result == "refused"
