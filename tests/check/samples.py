"""Members of a launch, and short views of notes."""

from firstfault.catalogue.loader import load
from firstfault.check.node.network import Choice, Interface
from firstfault.check.node.survey import Profile
from firstfault.check.plan import Seat
from firstfault.check.verdict import conclude

JOB = {"SLURM_JOB_ID": "41", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "gpu[07-08]"}
BATCH = JOB | {"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}
STEP = JOB | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_STEP_NUM_TASKS": "16",
}
STEP |= {"SLURM_PROCID": "11", "SLURM_LOCALID": "3"}


def member(index, size=2, seat=None, address=None, **fields):
    host = fields.pop("host", f"node{index + 1:02}")
    own = Interface("eth0", f"10.0.0.{index + 1}", mtu=1500, megabits=10_000)
    offered = own._replace(address=address) if address else own
    claims = {"size": size, "least": size, "rank": index, "host": "10.0.0.1", "port": 29500}
    defaults = {
        "gloo": Choice(offered, f"{host} resolves to {offered.address}", "own-name"),
        "route": own,
    }
    return Profile(host, host, Seat(**claims | (seat or {})), **defaults | fields)


def faults(notes):
    """(id, severity) of each. On the way, each must word itself without a gap."""
    for finding in conclude(notes, [], load(), None).findings:
        texts = (finding.title, finding.why, finding.confirm, *finding.fixes)
        assert not any("<" in text for text in texts), finding
    assert all(each.cause in load() for each in notes.faults)
    return [(each.cause, each.severity) for each in notes.faults]


def hosts(notes):
    return sorted({host for each in notes.faults for host in each.hosts})


def said(notes):
    return "\n".join(quote.text for each in notes.faults for quote in each.evidence)


def topics(notes):
    return [each.topic for each in notes.passed]


def gaps(notes):
    return [each.what for each in notes.skipped]
