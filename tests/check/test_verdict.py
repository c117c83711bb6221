from firstfault.catalogue.loader import load
from firstfault.check.notes import Notes, fault, passed, seen, skipped
from firstfault.check.verdict import combine, conclude
from firstfault.model.report import Findings


def report(setting=None, **by_host):
    return conclude(Notes(), list(by_host.items()), load(), setting)


def test_one_finding_names_every_node_with_the_fault_and_has_the_fix_for_the_setting():
    def small(host):
        return fault("shm-too-small", "warning", [host], [seen(host, "64 MiB")])

    verdict = report("docker", a=small("a"), b=passed("/dev/shm", "9 GiB"), c=small("c"))
    (finding,) = verdict.findings
    assert finding.hosts == ("a", "c") and len(finding.evidence) == 2
    assert "--shm-size" in finding.fixes[0] and not verdict.passed


def test_what_one_node_skipped_is_not_passed():
    verdict = report(a=passed("RAM", "9 GiB"), b=skipped("RAM", "unreadable"))
    assert not verdict.passed and verdict.skipped[0].what == "RAM on b"


def test_the_node_with_the_least_is_shown():
    verdict = report(a=passed("RAM", "9 GiB", 9), b=passed("RAM", "2 GiB", 2))
    assert verdict.passed == ("RAM: 2 GiB (on b, which has the least)",)


def test_a_cause_that_only_a_peer_knows_still_fails_the_check():
    assert report(a=fault("from-a-newer-release", "error", ["a"], [])).has_error


def test_evidence_that_is_left_out_is_counted():
    verdict = report(a=fault("bad-node", "error", ["a"], [seen("a", str(at)) for at in range(40)]))
    assert len(verdict.findings[0].evidence) == 32
    assert verdict.skipped[0].what == "8 more lines of evidence for bad-node"


def test_verdicts_of_nodes_that_never_met():
    one, other = report(a=fault("node-missing", "error", [], [])), Findings(passed=("x", "y"))
    both = combine([one, one, other, Findings(passed=("y",))])
    assert both.findings == one.findings and both.passed == ("y",)
