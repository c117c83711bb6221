"""Rules for a script's use of torch.distributed: its timeouts, and where its ranks diverge."""

from __future__ import annotations

import builtins
import re
from functools import cache

from firstfault.launch.commands.options import word_set
from firstfault.launch.job import JobSpec
from firstfault.launch.python import libraries
from firstfault.launch.python.values import Call, Loop, LoopExit, is_some_ranks_only
from firstfault.launch.rules.problem import LintProblem, Problems, error, warning
from firstfault.launch.text import Span

_GROUP_MAKERS = ("Accelerator", "PartialState", "init_process_group", "init_distributed")
_BARRIERS = ("barrier", "wait_for_everyone", "monitored_barrier")
_LIGHTNING = {"lightning", "pytorch_lightning"}
_HOOK = re.compile(r"on_\w+|(?:training|validation|test|predict)_(?:step|epoch_end)")
_LOGGING = word_set("print info debug warning setLevel set_verbosity_error")
_DISTRIBUTED_CHECKPOINT = re.compile(
    r"torch\.distributed\.checkpoint\.(?:\w+\.)?(?:save|load|async_save|get_\w*state_dict)"
)


def _timeout_of(call: Call) -> Span | None:
    """Where a call that makes a process group is given its timeout."""
    handlers = call.keywords.get("kwargs_handlers")
    for handler in (handlers.items or {}).values() if handlers else ():
        if handler.call and "timeout" in handler.call.keywords:
            return handler.call.span_of("timeout")
    name = next((key for key in ("ddp_timeout", "timeout") if key in call.keywords), None)
    return call.span_of(name) if name and call.constant(name) is not None else None


def timeout_not_applied(job: JobSpec) -> Problems:
    """Find a timeout that comes after the group is made, or that a new group does not get."""
    run = (call for call in job.calls if call.is_run)
    makers = [c for c in run if c.method in _GROUP_MAKERS or libraries.is_training_arguments(c)]
    if not makers or job.has_several_processes is False:
        return
    first, handlers = makers[0], makers[0].keywords.get("kwargs_handlers")
    may_have_one = not first.complete or (handlers is not None and handlers.items is None)
    if first_timeout := _timeout_of(first):
        for group in job.calls_to("new_group"):
            if group.constant("timeout", None, 1) is None:
                yield warning("timeout-not-applied/new-group", group.span, first_timeout)
    elif first.surely_runs and not may_have_one:
        for later in makers[1:]:
            # A second init_process_group is another branch's, or follows a destroy.
            if (timeout := _timeout_of(later)) and later.method != "init_process_group":
                yield warning("timeout-not-applied/late", timeout, first.span, call=first.method)


def _always_waits(call: Call, job: JobSpec) -> bool:
    """Whether the call is, or contains, a collective in any job of several ranks."""
    origins = list(call.receiver.origins()) if call.receiver else []
    if call.method in ("save_checkpoint", "load_checkpoint") and call.receiver:
        is_lightning = any(map(libraries.is_lightning_trainer, origins))
        is_lightning |= call.receiver.label == "trainer" and _is_in_hook(call, job)
        return is_lightning or libraries.is_engine(call.receiver)
    if call.method in ("train", "evaluate", "predict"):
        return any(map(libraries.is_trainer, origins))
    if (
        call.method == "all_gather"
        and call.receiver
        and call.receiver.label in ("self", "pl_module")
    ):
        return "group" not in call.keywords and _is_in_hook(call, job)
    return libraries.is_collective(call) or libraries.hides_collective(call)


def _is_in_hook(call: Call, job: JobSpec) -> bool:
    """Whether it is in a method that Lightning calls on every rank."""
    if not job.script or not call.span or not job.script.imports & _LIGHTNING:
        return False
    return bool(_HOOK.fullmatch(job.script.function_at(call.span)))


def _waits_when_sharded(call: Call, job: JobSpec) -> bool:
    """Whether the call has to gather this job's model from all ranks."""
    method, receiver = call.method, call.receiver
    is_sharded = job.uses_fsdp or job.zero_stage == 3
    if _DISTRIBUTED_CHECKPOINT.fullmatch(call.name):
        return call.constant("no_dist", False) is False and "process_group" not in call.keywords
    if call.name == "deepspeed.zero.GatheredParameters":
        return job.zero_stage == 3 and call.constant("enabled", True) is True
    if method == "save_16bit_model":
        return job.zero_stage in (3, None)
    if libraries.is_accelerator(receiver):
        is_state = method in ("save_state", "load_state") and (is_sharded or job.uses_deepspeed)
        return is_state or (method in ("get_state_dict", "save_model") and is_sharded)
    if method == "save_model" and receiver:
        return is_sharded and any(map(libraries.is_trainer, receiver.origins()))
    if method in ("state_dict", "clip_grad_norm_") and receiver and receiver.call:
        is_prepared = job.fsdp_version == 1 and libraries.is_prepare(receiver.call)
        return is_prepared or receiver.call.method in ("FSDP", "FullyShardedDataParallel")
    return False


def _operation(call: Call) -> str:
    """The name under which two calls match each other on different ranks."""
    if call.method in ("log", "log_dict"):
        return "synced log" if call.constant("sync_dist", False) is not False else "log"
    return "barrier" if call.method in _BARRIERS else call.method


def _may_hide_a_collective(call: Call) -> bool:
    is_undefined = call.name == call.method and call.name not in dir(builtins)
    return call.method not in _LOGGING and (libraries.is_in_other_file(call) or is_undefined)


def collective_on_some_ranks(job: JobSpec) -> Problems:
    """Find a collective that only some ranks reach, with no match on the others."""
    if not job.script or job.has_several_processes is False:
        return
    uneven = [call for call in job.calls if call.reach[0] != call.reach[1]]

    @cache
    def by_others(absent: int, is_run: bool) -> tuple[set[str], bool]:
        """What the rank at index `absent` calls instead, and whether that may hide a collective."""
        calls = [each for each in uneven if each.reach[absent] or each.reach[1 - absent] is False]
        may_hide = any(map(_may_hide_a_collective, calls))
        if not is_run:  # another file may call this function, and a second one on the other ranks
            calls += [c for c in job.calls if not c.is_run and c.reach[0] == c.reach[1]]
        return set(map(_operation, calls)), may_hide

    found: dict[Span | None, LintProblem] = {}
    for call in (each for each in uneven if is_some_ranks_only(each.reach)):
        always = _always_waits(call, job)
        if not always and not _waits_when_sharded(call, job):
            continue
        is_run = call.is_run or _is_in_hook(call, job)
        operations, may_hide = by_others(call.reach.index(False), is_run)
        if may_hide or _operation(call) in operations:
            continue
        wording = {
            (True, True): "collective-mismatch/only-rank-0",
            (True, False): "collective-mismatch/only-rank-0-inside",
            (False, True): "collective-mismatch/not-rank-0",
            (False, False): "collective-mismatch/not-rank-0-inside",
        }[call.reach[1] is False, libraries.is_collective(call)]
        is_stage_known = call.method != "save_16bit_model" or job.zero_stage == 3
        waits = always or (call.surely_runs and is_stage_known)
        is_wrong = call.is_run and waits and not job.script.is_partial and not call.is_optional
        problem = error(wording, call.span, call.guard, certain=is_wrong, call=call.method)
        # One test is one mistake, however many collectives it guards.
        first = found.setdefault(call.guard or call.span, problem)
        if is_wrong and first.severity != "error":
            found[call.guard or call.span] = problem
    yield from found.values()


def groups_differ(job: JobSpec) -> Problems:
    """Find a `new_group` to which each rank gives only the members of its own group."""
    for call in job.calls_to("new_group") if job.has_several_processes is not False else ():
        ranks = call.argument("ranks", 0)
        if ranks and ranks.is_from_rank and libraries.is_collective(call):
            yield warning("collective-mismatch/own-group", call.span, ranks.span)


def monitored_on_one_rank(job: JobSpec) -> Problems:
    """Find a metric that only rank 0 logs, and on which a Lightning callback decides."""
    trainers = list(filter(libraries.is_lightning_trainer, job.calls))
    is_single = all(
        each.constant("devices", ...) == 1 == each.constant("num_nodes", 1) for each in trainers
    )
    if job.has_several_processes is False or (trainers and is_single):
        return
    callbacks = job.calls_to("ModelCheckpoint", "EarlyStopping")
    monitors = {
        call.constant("monitor", None, 0 if call.method == "EarlyStopping" else 2): call
        for call in callbacks
    }
    for name in monitors.keys() - {None, ...}:
        logs = [call for call in job.calls_to("log", "log_dict") if name in _logged_names(call)]
        if logs and all(c.constant("rank_zero_only") is True or c.reach[1] is False for c in logs):
            spans = logs[0].span_of("rank_zero_only"), monitors[name].span_of("monitor")
            values = {"metric": name, "callback": monitors[name].method}
            yield warning("collective-mismatch/monitor", *spans, **values)


def _logged_names(call: Call) -> list[object]:
    first = call.argument("name", 0)
    return [first.constant, *(first.items or ())] if first else []


def _trains(call: Call) -> bool:
    """Whether it is a backward pass, or a function from elsewhere that gets the model to train."""
    has_model = any(each.made_by("prepare", *libraries.DATA_PARALLEL) for each in call.arguments)
    return call.method == "backward" or (call.method.startswith("train") and has_model)


def _first_wait(loop: Loop, after: int, job: JobSpec) -> Call | None:
    """The loop's first call, from the order `after` on, in which a rank waits for the others."""
    wraps_model = job.calls_to("Accelerator", *libraries.DATA_PARALLEL)
    syncs = wraps_model or any(map(libraries.is_deepspeed_initialize, job.calls))
    later = (call for call in loop.calls if call.order >= after)
    return next((c for c in later if libraries.is_collective(c) or (syncs and _trains(c))), None)


def _is_matched(leaving: LoopExit, loop: Loop) -> bool:
    """Whether the other ranks have an exit of their own, as after a send and a receive."""
    sides = {each.reach[0] is False for each in loop.exits if is_some_ranks_only(each.reach)}
    return is_some_ranks_only(leaving.reach) and len(sides) == 2


def loop_left_by_some_ranks(job: JobSpec) -> Problems:
    """Find a `break`, `continue` or `return` that one rank may take while the others wait."""
    for loop in job.script.loops if job.script and job.has_several_processes is not False else ():
        for leaving in loop.exits:
            skips = leaving.keyword == "continue"
            wait = _first_wait(loop, leaving.order if skips else 0, job)
            if wait and not _is_matched(leaving, loop):
                wording = {
                    (True, True): "ranks-out-of-step/some-ranks",
                    (True, False): "ranks-out-of-step/per-rank-value",
                    (False, True): "rank-left-early/some-ranks",
                    (False, False): "rank-left-early/per-rank-value",
                }[skips, is_some_ranks_only(leaving.reach)]
                yield warning(wording, leaving.test, leaving.span, wait.span, call=wait.method)


RULES = (
    timeout_not_applied,
    groups_differ,
    monitored_on_one_rank,
    collective_on_some_ranks,
    loop_left_by_some_ranks,
)
