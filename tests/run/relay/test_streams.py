import os

from firstfault.run.relay.streams import Channel


def test_a_channel_that_is_told_to_leave_first_passes_on_what_was_written(tmp_path):
    """As when a slow reader has held it up until after the job's end."""
    saved = []
    with (tmp_path / "out").open("wb") as target:
        channel = Channel(target.fileno(), None, saved.append, lambda: None)
        os.write(channel.inlet, b"last words\n")
        os.close(channel.inlet)
        channel.leave()
        channel.run()
        channel.close()
    assert b"".join(saved) == (tmp_path / "out").read_bytes() == b"last words\n"
