"""The entry point of that process."""

from __future__ import annotations

import gc
import json
import os
import sys
import threading

from firstfault.probe.monitor import processes
from firstfault.read.run_folder.layout import Exit
from firstfault.run.options import Options, Seat
from firstfault.run.watch import voice
from firstfault.run.watch.post import Post

OBJECTS_BETWEEN_COLLECTIONS = 200_000  # a large job's state is a million objects, with no cycles


def main() -> None:
    processes.outlast_the_jobs_signals()  # when we go is the wrapper's decision
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    brief = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_follow_wrapper, daemon=True).start()
    post = Post(Seat(*brief["seat"]), Options(**brief["options"]))
    try:
        if brief["task"] == "watch":
            from firstfault.run.watch.election import watch

            watch(post)
        else:
            from firstfault.run.watch.conclusion import conclude

            conclude(post, Exit(brief["status"], brief["signal"]))
            voice.order(finished=True)
    except Exception as error:
        voice.remark(f"the analysis failed, which does not affect the job: {error!r}")
    os._exit(0)


def _follow_wrapper() -> None:
    while os.read(0, 1024):
        pass
    os._exit(0)
