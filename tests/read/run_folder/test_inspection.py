"""How the findings of several ranks and nodes become one anomaly."""

import pytest

import firstfault
from tests.read.run_folder import folders

NAMES = [["a.weight", 1], ["b.weight", 3]]
SAME = [1.0, 2.0, 3.0, 4.0]


def origin(stage, number, order=0):
    place = ["/job/train.py", 7, "forward"]
    return {"stage": stage, "where": "in", "module": "a (Linear)", "place": place} | {
        "operation": None,
        "number": number,
        "order": order,
        "step": number,
    }


def ruined(*where, **more):
    found = {"passes": 40, "bad_losses": 5, "bad_weights": True, "origin": origin(*where)}
    return {"limits": {}, **found, **more}


def replica(by_step, size, number=0):
    digests = [[step, hash(tuple(each)) % 2**32] for step, each in by_step.items()]
    stored = {"number": number, "group": [7, size], "names": NAMES, "digests": digests}
    return [{**stored, "fingerprints": list(by_step.items())}]


def explain(root, inspections, replicas=(), output="step 1 loss 2.3\n"):
    """A running job with one rank on each node."""
    ranks = [
        [{**folders.rank(n, "works", 0.0), "inspection": e}] for n, e in enumerate(inspections)
    ]
    extra = {node: {"replicas": [each]} for node, each in enumerate(replicas)}
    return firstfault.explain(folders.write_folder(root, ranks, output=output, extra=extra))


def compare(root, replicas):
    found = {"limits": {}, "passes": 40, "replicas": 0, "bypasses": [None]}
    return explain(root, [found] * len(replicas), replicas).anomalies


@pytest.mark.parametrize(
    ("origins", "ranks"),
    [
        ([("forward", 21, 1), ("loss", 20, 9), ("update", 20)], (1,)),
        ([("loss", 20, 9), ("forward", 20, 7), ("forward", 20, 4)], (2,)),
        ([("backward", 20), ("update", 20), ("backward", 20)], (0, 2)),
        ([("update", 20)] * 3, ()),
    ],
)
def test_the_earliest_origin_names_the_ranks(tmp_path, origins, ranks):
    (anomaly,) = explain(tmp_path, [ruined(*each) for each in origins]).anomalies
    assert (anomaly.ranks, anomaly.since_step) == (ranks, 20)


def test_no_rank_is_blamed_while_another_nodes_file_is_behind(tmp_path):
    behind = {"limits": {}, "passes": 15}
    assert not explain(tmp_path, [ruined("update", 20), behind]).anomalies


def test_no_rank_is_blamed_for_its_update_if_another_ended_before_it_reported(tmp_path):
    ended = folders.ended(5.0, -9)
    found = [ruined("update", 20), {"limits": {}, "passes": 15}]
    ranks = [{**folders.rank(n, ending=ended), "inspection": e} for n, e in enumerate(found)]
    (anomaly,) = firstfault.explain(folders.write_folder(tmp_path, [ranks], status=1)).anomalies
    assert (anomaly.ranks, anomaly.confidence) == ((), "likely")


def test_another_ranks_overflow_is_not_the_origin(tmp_path):
    overflow = ruined("backward", 3, bad_losses=0, bad_weights=False)
    lasting = ruined("forward", 4, bad_losses=36, bad_weights=False)
    assert explain(tmp_path, [overflow, lasting]).anomalies[0].ranks == (1,)


def test_a_few_bad_losses_beside_sound_weights_are_no_alarm(tmp_path):
    assert not explain(tmp_path, [ruined("input", 35, bad_weights=False)]).anomalies


@pytest.mark.parametrize(("first", "since"), [(0, 20), (5000, 5025)])
def test_a_printed_loss_joins_it_and_gives_a_resumed_jobs_step(tmp_path, first, since):
    lines = (f"step {first + n} loss {'nan' if n > 20 else 1.5}\n" for n in range(0, 40, 5))
    found = [ruined("input", 20), ruined("update", 20)]
    (anomaly,) = explain(tmp_path, found, output="".join(lines)).anomalies
    assert (anomaly.ranks, anomaly.since_step) == ((0,), since)
    assert anomaly.evidence[-1].text == f"step {first + 25} loss nan"


def test_a_damaged_record_is_skipped_and_the_node_is_kept(tmp_path):
    diagnosis = explain(tmp_path, [{"limits": 3}, {"limits": {}, "replicas": 9}])
    assert ["damaged" in each.why for each in diagnosis.skipped] == [True]
    assert list(diagnosis.job.ranks_seen) == [0, 1]


@pytest.mark.parametrize(
    ("offsets", "ranks"), [((0, 1, 0), (1,)), ((0, 1), ()), ((0, 0, 1, 1), ()), ((0, 1, 2), ())]
)
def test_ranks_are_named_only_against_a_majority(tmp_path, offsets, ranks):
    def own(offset):
        apart = [1.0, 2.0, 3.0 + offset, 4.0]
        return replica({0: SAME, 4: SAME, 8: apart, 12: apart}, len(offsets))

    (anomaly,) = compare(tmp_path, [own(each) for each in offsets])
    assert (anomaly.id, anomaly.ranks, anomaly.since_step) == ("replicas-diverged", ranks, 8)
    assert "one of the 3 from b.weight on" in anomaly.why


@pytest.mark.parametrize(
    "other",
    [
        replica({0: SAME, 4: [1.000001, *SAME[1:]], 8: [1.000001, *SAME[1:]]}, 2),
        replica({0: [9.0] * 4, 4: [9.0] * 4, 8: SAME}, 2),
        replica({0: SAME, 12: [9.0] * 4, 16: [9.0] * 4}, 2),
        replica({0: [9.0] * 4, 4: [9.0] * 4, 8: [9.0] * 4}, 2, number=1),
    ],
    ids=["rounding", "together again", "another step", "another model"],
)
def test_other_differences_are_no_alarm(tmp_path, other):
    assert not compare(tmp_path, [replica({0: SAME, 4: SAME, 8: SAME}, 2), other])
