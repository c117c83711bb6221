"""The exit status that stands for each `action`, under `--exit-by-action`."""

from firstfault.model.report import Action, Diagnosis

# Clear of sysexits.h (64-78), SkyPilot (100-103), Python (120), timeout and shells (124 and up).
# srun gives its tasks' highest status, so a node that knows more outranks one that lost a peer.
ACTION_STATUSES: dict[Action, int] = {"investigate": 90, "retry": 91, "exclude-host": 92, "fix": 93}


def action_of(diagnosis: Diagnosis) -> Action:
    """What to do about a job that failed or is stalled."""
    return diagnosis.cause.action if diagnosis.cause else "investigate"
