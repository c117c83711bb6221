"""What `run --inspect` found in the ranks' tensors. docs/run-folder.md lists the fields."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

from msgspec import Struct, convert

from firstfault.model.anomalies import LOSS_NOT_FINITE, ObservedAnomaly
from firstfault.model.observations import Observations
from firstfault.model.report import Evidence, Frame, Skipped
from firstfault.model.words import counted, name_ranks
from firstfault.read.run_folder.attempt import AttemptState
from firstfault.read.run_folder.state import ProcessState

_LASTING, _LASTING_AT_END = 10, 3  # non-finite losses in a row, while the weights are finite
_TOLERANCE = 1e-5  # of a parameter's norm. Two kinds of GPU may round a sum differently
_LATER_STAGES = {"backward": 1, "update": 2}
_LIMITS = {
    "compiled": ("the modules of {ranks}", "they are compiled or scripted, or are not called"),
    "captured": ("the CUDA graphs of {ranks}", "no check is captured, so a replay makes none"),
    "budget": ("some modules of {ranks}", "to check them at every step would slow the job"),
    "local-updates": ("the replicas of {ranks}", "they take steps apart, as in local SGD"),
    "join": ("the replicas of {ranks}", "under DDP's `join`, the ranks' steps are not the same"),
    "error": ("the tensors of {ranks}", "inspection was turned off by its own {detail}"),
    "no-ddp": ("the replicas of {ranks}", "only DDP's are compared, and not sharded parameters"),
    "no-backward": ("the tensors of {ranks}", "no backward pass was seen"),
    "damaged": ("the tensors of {ranks}", "the record of their inspection is damaged"),
}


class StoredOrigin(Struct):
    """The first non-finite value that one rank saw."""

    stage: Literal["input", "forward", "loss", "unseen", "backward", "update"]
    where: str
    module: str
    place: Frame | None
    operation: Frame | None  # the line of a risky operation there
    number: int  # of its backward pass
    order: int  # within its forward pass
    step: int


class StoredReplica(Struct):
    """The fingerprints of one DDP model on one rank."""

    number: int  # among the rank's DDP models
    group: tuple[int, ...]  # a digest of its ranks, and their number
    names: list[tuple[str, int]]  # each part's first parameter, and how many it has
    fingerprints: list[tuple[int, tuple[float, ...]]]  # by step: each part's sum and norm
    digests: list[tuple[int, int]]


class Inspection(Struct):
    """What one rank found."""

    limits: Mapping[str, str]
    passes: int = 0
    bad_losses: int = 0  # in a row
    bad_weights: bool = False
    origin: StoredOrigin | None = None
    replicas: int | None = None  # in its node's table
    bypasses: tuple[Frame | None, ...] = ()


class _Rank(NamedTuple):
    number: int
    state: ProcessState
    found: Inspection
    replicas: Sequence[StoredReplica]


class _Copy(NamedTuple):
    """One rank's replica of a model."""

    rank: _Rank
    stored: StoredReplica
    bypass: Frame | None


def inspected(state: AttemptState) -> Observations:
    """The anomalies that inspection found, and what it could not look at."""
    ranks = list(_ranks(state))
    models = () if state.is_sweep else _models(ranks)
    found = [_non_finite_loss(ranks, state.silent), *map(_divergence, models)]
    # One of each kind: the models of one job come apart together.
    first = {each.id: each for each in reversed(found) if each}
    return Observations(anomalies=[*reversed(first.values())], skipped=[*_skipped(ranks)])


def _ranks(state: AttemptState) -> Iterator[_Rank]:
    replicas: dict[tuple[str, int | None], list[StoredReplica]] = {}
    for each in (each for each in state.ranks if each.inspection):
        try:
            found = convert(each.inspection, Inspection)
            if (key := (each.node, found.replicas)) not in replicas:
                table = state.nodes[each.node].replicas
                stored = [] if found.replicas is None else table[found.replicas]
                replicas[key] = convert(stored, list[StoredReplica])
            yield _Rank(each.process.rank or 0, each, found, replicas[key])
        except (ValueError, LookupError):
            yield _Rank(each.process.rank or 0, each, Inspection({"damaged": ""}), ())


def _skipped(ranks: Sequence[_Rank]) -> Iterator[Skipped]:
    by_limit: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank in ranks:
        limits = dict(rank.found.limits)
        if not (rank.found.passes or limits or rank.state.active):
            limits["no-backward"] = ""
        if rank.found.passes and not rank.replicas and len(ranks) > 1:
            limits["no-ddp"] = ""
        for limit in limits.items():
            by_limit[limit].append(rank.number)
    for (name, detail), numbers in by_limit.items():
        if name in _LIMITS:
            values = {"ranks": name_ranks(sorted(numbers)), "detail": detail}
            yield Skipped(*(text.format(**values) for text in _LIMITS[name]))


def _non_finite_loss(ranks: Sequence[_Rank], silent: set[str]) -> ObservedAnomaly | None:
    """The earliest of the ranks' origins, once a loss has stayed non-finite or ended a rank."""
    if not any(map(_is_lasting, ranks)):
        return None
    # A gradient that has done its rank no harm was a scaler's overflow.
    origins = [
        (rank, origin)
        for rank in ranks
        if (origin := rank.found.origin)
        if origin.stage not in _LATER_STAGES or rank.found.bad_losses or rank.found.bad_weights
    ]
    earliest = min((_time_of(origin) for _, origin in origins), default=None)
    if earliest is None:
        return None
    firsts = [(rank, origin) for rank, origin in origins if _time_of(origin) == earliest]
    origin = firsts[0][1]
    counting = (each for each in ranks if {"error", "captured"}.isdisjoint(each.found.limits))
    behind = [each.state for each in counting if 0 < each.found.passes <= origin.number]
    if any(each.active and each.node not in silent for each in behind):
        return None  # an earlier origin may still be on its way
    # Ruined weights are all that the other ranks see of a gradient that an all-reduce spreads.
    is_unplaced = origin.stage == "update" and bool(behind or len(firsts) == len(ranks) > 1)
    named = [] if is_unplaced else [rank for rank, _ in firsts]
    lasts = any(each.found.bad_losses for each in ranks)
    effect = "The loss has not been finite since." if lasts else "The job ended soon after."
    text = f"first non-finite value: after {counted(origin.step, 'step')}, {_described(origin)}"
    return ObservedAnomaly(
        LOSS_NOT_FINITE,
        origin.stage,
        {"where": _where(origin), "effect": effect},
        ranks=tuple(each.number for each in named),
        hosts=_hosts(named),
        location=origin.operation or origin.place,
        evidence=(Evidence(firsts[0][0].state.file, None, text, firsts[0][0].number),),
        since_step=origin.step,
        confidence="likely" if is_unplaced else None,
    )


def _is_lasting(rank: _Rank) -> bool:
    found = rank.found
    if found.bad_weights and (found.bad_losses or not rank.state.active):
        return True
    if rank.state.error and found.origin and found.origin.stage not in _LATER_STAGES:
        return found.origin.number >= found.passes - 1  # the script's own check may have ended it
    return found.bad_losses >= (_LASTING if rank.state.active else _LASTING_AT_END)


def _time_of(origin: StoredOrigin) -> tuple[int, int, bool, int]:
    """A key that orders the origins of different ranks. A collective may spread one in its pass."""
    is_in_order = origin.stage not in ("input", "unseen", *_LATER_STAGES)
    stage = _LATER_STAGES.get(origin.stage, 0)
    return origin.number, stage, origin.stage == "unseen", origin.order if is_in_order else 0


def _where(origin: StoredOrigin) -> str:
    if origin.where == "anywhere":
        return "in the model"
    if origin.where == "before":
        return f"in the code before module {origin.module}"
    return f"in module {origin.module}" if origin.module else "in the loss"


def _described(origin: StoredOrigin) -> str:
    return {
        "input": "in the batch",
        "unseen": "in the loss",
        "backward": f"in the backward pass, {_where(origin)}",
        "update": "in the weights after the optimizer's step",
    }.get(origin.stage, _where(origin))


def _hosts(ranks: Iterable[_Rank]) -> tuple[str, ...]:
    return tuple(each.state.process.host for each in ranks if each.state.process.host)


def _models(ranks: Sequence[_Rank]) -> Iterator[list[_Copy]]:
    """The copies of each DDP model."""
    models: dict[object, list[_Copy]] = defaultdict(list)
    for rank in ranks:
        for own, bypass in zip(rank.replicas, rank.found.bypasses, strict=False):
            if own.fingerprints and own.group:
                models[own.number, own.group, tuple(own.names)].append(_Copy(rank, own, bypass))
    return (copies for copies in models.values() if len(copies) > 1)


def _divergence(copies: Sequence[_Copy]) -> ObservedAnomaly | None:
    """The anomaly, if the copies differ at the last step of which all have a fingerprint."""
    fingerprints = [dict(each.stored.fingerprints) for each in copies]
    step = max(set(fingerprints[0]).intersection(*fingerprints), default=None)
    if step is None:
        return None
    distinct = {each[step] for each in fingerprints}
    if len(distinct) == 1:
        return None
    # Rounding apart, a majority has the middle value of each number.
    columns = zip(*(each[step] for each in fingerprints), strict=False)
    middle = tuple(sorted(column)[len(column) // 2] for column in columns)
    parts = {each: _differing_parts(each, middle) for each in distinct}
    odd = [copy for copy, own in zip(copies, fingerprints, strict=True) if parts[own[step]]]
    steps = _steps_apart(copies, step)
    differing = sorted({part for each in parts.values() for part in each})
    names = copies[0].stored.names
    is_over = not any(each.rank.state.active for each in copies)
    if not odd or len(steps.apart) < (1 if is_over else 2) or differing[-1] >= len(names):
        return None
    has_majority = 2 * (len(copies) - len(odd)) > copies[0].stored.group[-1]
    named = [each.rank for each in odd] if has_majority else []
    name, size = names[differing[0]]
    parameter = name if size == 1 else f"one of the {size} from {name} on"
    bypass = next((each.bypass for each in (*odd, *copies) if each.bypass), None)
    share = f"{len(differing)} of {counted(len(names), 'part')} of the model"
    text = f"after {counted(step, 'step')}, the ranks differ in {share}, first in {parameter}"
    return ObservedAnomaly(
        "replicas-diverged",
        "bypassed" if bypass else "from-the-start" if steps.apart[-1] == 0 else None,
        {"parameter": parameter, "agreed": steps.agreed, "when": f"since step {steps.apart[-1]}"},
        ranks=tuple(each.number for each in named),
        hosts=_hosts(named),
        location=bypass,
        evidence=(Evidence(odd[0].rank.state.file, None, text),),
        since_step=steps.apart[-1],
    )


def _differing_parts(one: Sequence[float], other: Sequence[float]) -> list[int]:
    pairs = zip(one[::2], other[::2], one[1::2], other[1::2], strict=False)
    return [
        at
        for at, (total, other_total, norm, other_norm) in enumerate(pairs)
        if abs(total - other_total) > _TOLERANCE * max(norm, abs(total))
        or abs(norm - other_norm) > _TOLERANCE * norm
    ]


class _Steps(NamedTuple):
    apart: list[int]  # the last first
    agreed: int | None  # the one before those


def _steps_apart(copies: Sequence[_Copy], last: int) -> _Steps:
    """The steps in a row, up to `last`, at which the copies were seen to differ."""
    digests = [dict(each.stored.digests) for each in copies]
    common = sorted(set(digests[0]).intersection(*digests), reverse=True)
    steps = [step for step in common if step <= last]
    apart = list(takewhile(lambda step: len({each[step] for each in digests}) > 1, steps))
    return _Steps(apart, steps[len(apart)] if len(apart) < len(steps) else None)
