import json
import sys
import types

from firstfault.probe import recorder


def positions_of(monkeypatch, dumper, entries, enqueued, completed):
    status = {
        "last_enqueued_collective": str(enqueued),
        "last_completed_collective": str(completed),
    }
    common = {"pg_id": 0, "process_group": ["0", "default_pg"]}
    trace = {
        "pg_status": {"0": status},
        "entries": [
            {**common, "profiling_name": name, "collective_seq_id": seq, "retired": retired}
            for name, seq, retired in entries
        ],
    }
    native = types.SimpleNamespace(**{dumper: lambda *_: json.dumps(trace)})
    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", native)
    [group] = recorder.positions()
    return group["open"], group["recent"][-1]["profiling_name"], group["entered"]


def test_gloo_finishing_out_of_order_is_no_wait(monkeypatch):
    entries = [("gloo:all_reduce", 1, True), ("gloo:all_reduce", 2, True)]
    assert positions_of(monkeypatch, "_dump_fr_trace_json", entries, 2, 1) == (
        False,
        "gloo:all_reduce",
        2,
    )


def test_the_parts_of_a_finished_nccl_batch_are_no_wait(monkeypatch):
    entries = [
        ("nccl:send 0->1", 0, False),
        ("nccl:coalesced", 0, True),
        ("nccl:broadcast", 1, False),
        ("nccl:all_reduce", 2, False),
    ]
    assert positions_of(monkeypatch, "_dump_nccl_trace_json", entries, 2, 0) == (
        True,
        "nccl:broadcast",
        2,
    )
