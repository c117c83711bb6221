"""What `firstfault run` must make of each scene. A blame is the cause's id, ranks and function."""

from typing import NamedTuple


class Scene(NamedTuple):
    function: str  # in jobs/scenes.py; for Gloo, a fault of tests/run/jobs/faulty.py
    report: tuple | None  # the blame at the threshold; None if there must be no report
    ending: tuple | None = None  # the blame once the job has ended, if that is another
    ranks: int = 2
    variables: dict = {}  # noqa: RUF012
    says: str = ""  # something that must be printed
    status: int = 124
    since: tuple = (2, 0)  # the first torch that can play it
    before_2_5: dict = {}  # the fields that are otherwise on an older torch  # noqa: RUF012
    is_fake_only: bool = False


ABSENT = ("rank-never-arrived", [1], "save_checkpoint")
ALL_INSIDE = ("collective-never-finished", [], None)
NOT_STARTED = ("gpu-never-started", [1], "steps")
MISMATCH = ("collective-mismatch", [1])
TIMING = {"TORCH_NCCL_ENABLE_TIMING": "1"}
BLOCKING = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
NO_NVML = {"FAKE_GPU_NVML": "0"}
HIDDEN = "unfinished operations cannot be seen"


def healthy(function, report=None, **more):
    return Scene(function, report, status=0, **more)


SCENES = {
    "absent": Scene("absent", ABSENT),
    "endless-loop": Scene("endless_loop", (*ABSENT[:2], "find_batch")),
    "repeating-line": Scene("repeating_line", (*ABSENT[:2], "wait_for_lock")),
    "gil-culprit": Scene("gil_culprit", ("rank-unresponsive", [1], "refresh_cache")),
    "ddp-init": Scene("ddp_init", ABSENT),
    "ddp": Scene("ddp", ABSENT),
    "fsdp": Scene("fsdp", ABSENT),
    "mesh": Scene("mesh", ABSENT, ranks=4, says="of group mesh_", before_2_5={"says": "of group"}),
    "send-recv": Scene("send_recv", ABSENT),
    "irecv-overtaken": Scene("irecv_overtaken", ABSENT, ranks=3),
    "pipeline": Scene("pipeline", ABSENT, ranks=3),
    "functional": Scene("functional_collective", ABSENT),
    "first-functional": Scene("first_functional_collective", ABSENT),
    "blocking-wait": Scene("functional_collective", ABSENT, variables=BLOCKING, says=HIDDEN),
    "no-recorder": Scene(
        "absent", ABSENT, variables={"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, says=HIDDEN
    ),
    "nccl2": Scene(
        "absent", ABSENT, variables={"SCENE_BACKEND": "nccl2"}, says=HIDDEN, since=(2, 14)
    ),
    "two-backends": Scene(
        "two_backends", ABSENT, variables={"SCENE_BACKEND": "cpu:gloo,cuda:nccl"}
    ),
    "gil-victim": Scene("gil_victim", ABSENT),
    "no-nvml": Scene(
        "send_recv", ABSENT, variables=NO_NVML, says="NVML is not available", is_fake_only=True
    ),
    "gil-victim-asleep": Scene(
        "gil_victim", ABSENT, variables={"FAKE_GPU_SPIN": "0"}, is_fake_only=True
    ),
    "driver-stuck": Scene("driver_stuck", ABSENT, is_fake_only=True),
    "in-backward": Scene("in_backward", ABSENT),
    "in-thread": Scene("in_thread", ABSENT),
    "graph-replay": Scene("graph_replay", ABSENT),
    "loader-worker": Scene("loader_worker", ("dataloader-stuck", [1], "save_checkpoint")),
    "leaves-loop-early": Scene(
        "leaves_loop_early",
        (*MISMATCH, "leaves_loop_early"),
        ranks=3,
        # There the recorder calls a barrier an all_reduce.
        before_2_5={"ending": ("collective-size-mismatch", [1], "leaves_loop_early")},
    ),
    "other-collective": Scene(
        "other_collective", ALL_INSIDE, (*MISMATCH, "other_collective"), ranks=3
    ),
    "extra-batch": Scene("extra_batch", ("wait-cycle", [1], "steps"), ranks=3, since=(2, 8)),
    "hung-kernel": Scene("hung_kernel", ALL_INSIDE, says="TORCH_NCCL_ENABLE_TIMING=1"),
    "hung-kernel-timed": Scene(
        "hung_kernel",
        NOT_STARTED,
        variables=TIMING,
        before_2_5={"report": ALL_INSIDE, "ending": NOT_STARTED},
    ),
    "connect": Scene("connect", ALL_INSIDE, is_fake_only=True),
    "xid": Scene("xid", ("gpu-firmware-fault", [1], None), is_fake_only=True),
    "lost-gpu": Scene("lost_gpu", ("gpu-lost", [1], None), is_fake_only=True),
    "hung-nvml": Scene("hung_nvml", ABSENT, is_fake_only=True),
    "raises": Scene("raises", None, ("uncaught-exception", [1], "compute_loss"), status=1),
    "healthy-training": healthy("healthy_training"),
    "pause": healthy("pause", ("all-ranks-idle", [], "pause"), says="is withdrawn"),
    "blocking-pause": healthy(
        "pause",
        ("all-ranks-idle", [], "pause"),
        variables={**BLOCKING, "TORCH_NCCL_CUDA_EVENT_CACHE": "0"},
    ),
    "slow-capture": healthy("slow_capture", ("all-ranks-idle", [], "work")),
    "silent-replay": healthy("silent_replay", variables=NO_NVML),
    "working-rank": healthy("working_rank", says="waiting for rank 1, which is still working"),
    "long-kernel": healthy(
        "long_kernel", says="waiting for rank 1, which is still working", is_fake_only=True
    ),
    "slow-gpu": healthy(
        "slow_gpu", variables=TIMING, says="whose GPU is throttled", since=(2, 5), is_fake_only=True
    ),
}

GLOO_SCENES = {
    "gloo-absent": Scene("stuck-saving", ABSENT),
    "gloo-ddp": Scene("stuck-in-ddp", ABSENT),
    "gloo-recv": Scene("recv", ABSENT),
    "gloo-subgroup": Scene("subgroup", ABSENT, ranks=4),
    "gloo-uneven": Scene("uneven", (*MISMATCH, "train"), ranks=3),
    "gloo-other-collective": Scene("other-collective", (*MISMATCH, "inject"), ranks=3),
    "gloo-before-init": Scene("before-init", ("rank-never-reached-init", [1], "stage_dataset")),
    "gloo-gil": Scene("gil", ("rank-unresponsive", [1], "refresh_cache")),
    "gloo-healthy": healthy("none"),
}


def on_release(scene, torch):
    """The scene as it must go on this release of torch, with its ending filled in."""
    scene = scene._replace(**scene.before_2_5) if torch < (2, 5) else scene
    return scene._replace(ending=scene.ending or (scene.report if scene.status else None))
