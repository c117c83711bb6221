"""The recipes of docs/schedulers.md, taken from that page and run with one rank on each node."""

import json
import re
import shutil
import sys
import time

import pytest
import yaml

from firstfault.model.statuses import ACTION_STATUSES
from tests.cluster.commands import wait_for
from tests.needs import need, need_module
from tests.test_docs import ROOT, blocks, parsed
from tests.test_docs_on_slurm import SMALLER

PAGE = ROOT / "docs/schedulers.md"
REQUEUE, NOTIFY, NOTIFYING_JOB = blocks(PAGE, "sh")
KUBERNETES, SKYPILOT = blocks(PAGE, "yaml")
TOKEN = "hf_" + "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dE3f"
TRAIN = """
import socket, torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(4):
    if step == 2 and socket.gethostname() == "node02":
        raise {error}
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
print("trained on " + socket.gethostname())
"""
ECC = "RuntimeError('CUDA error: uncorrectable ECC error encountered')"
BUG = f"""ValueError('no "labels" in /home/mara/shard-7, fetched with {TOKEN}')"""
CHAT = """
import http.server
class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with open("posted", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
server = http.server.HTTPServer(("10.77.0.1", 8080), Hook)
print("listening", flush=True)
server.serve_forever()
"""


def smaller(script):
    for large, small in SMALLER.items():
        script = script.replace(large, small)
    return script


@pytest.fixture
def train(tmp_path):
    """`train(error)` writes a train.py that raises the error on node02."""
    need_module("torch")
    need(shutil.which("jq") and shutil.which("curl"), "jq and curl")
    return lambda error: (tmp_path / "train.py").write_text(TRAIN.format(error=error))


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.parametrize("slurm", [4], indirect=True)
def test_a_job_is_requeued_without_the_bad_host_and_those_excluded_before(slurm, train, tmp_path):
    train(ECC)
    (tmp_path / "job.sbatch").write_text(smaller(REQUEUE))
    job = slurm.submit("job.sbatch", "--exclude", "node03")
    log = tmp_path / f"slurm-{job}.out"

    def has_excluded_or_ended():
        state, excluded = slurm.sh(f"squeue -h -t all -j {job} -o '%T %x'").split()
        return (state == "PENDING" and excluded != "node03") or state in ("FAILED", "COMPLETED")

    wait_for(lambda: log.exists() and "srun: error" in log.read_text(), "the failure")
    wait_for(has_excluded_or_ended, "the requeue")
    # We cut Slurm's two minutes short, but a node refuses the job in the second of its requeue.
    requeued = time.time()
    wait_for(lambda: time.time() > requeued + 2, "a later second")
    slurm.run(f"scontrol update JobId={job} StartTime=now")
    ended, output = slurm.wait(job), log.read_text()
    assert (ended, output.count("[gpu-ecc-error]")) == ("COMPLETED", 1), output
    assert sorted(re.findall(r"trained on (node\d+)", output)) == ["node01", "node04"], output


@pytest.mark.slow
@pytest.mark.cluster
def test_the_redacted_verdict_is_posted_once(slurm, train, tmp_path):
    train(BUG)
    chat = slurm.start([sys.executable, "-c", CHAT])
    wait_for(lambda: "listening" in chat.out, "the chat server")
    (tmp_path / "notify.sh").write_text(NOTIFY)
    (tmp_path / "notify.sh").chmod(0o700)
    (tmp_path / "job.sbatch").write_text(smaller(NOTIFYING_JOB))
    slurm.nodes.env.update(WEBHOOK_URL="http://10.77.0.1:8080/hook", no_proxy="*")
    job = slurm.submit("job.sbatch")
    ended, output = slurm.wait(job), (tmp_path / f"slurm-{job}.out").read_text()
    assert (ended, "--on-failure" in output) == ("FAILED", False), output
    text = json.loads((tmp_path / "posted").read_text())["text"]  # a second post would not parse
    assert text.startswith(f"Job {job} failed.\n## First fault: ValueError")
    assert ("node02" in text, "/home/user-" in text) == (True, True), text
    assert ("mara" in text, TOKEN in text) == (False, False), text


@pytest.mark.thorough
def test_the_manifests_fit_the_kubernetes_schema():
    need_module("kubernetes_validate")
    from kubernetes_validate import utils

    service, job = yaml.safe_load_all(KUBERNETES)
    for version in ("1.31", utils.latest_version()):
        for manifest in (service, job):
            utils.validate(manifest, version, strict=True)
    with pytest.raises(utils.ValidationError):
        utils.validate({**job, "spec": {**job["spec"], "failurePolicy": {}}}, "1.31", strict=True)


def test_the_policies_and_the_table_have_the_statuses_of_the_code():
    rows = re.findall(r"^\| (\d+) \| `([\w-]+)` \|", PAGE.read_text(), re.MULTILINE)
    assert {action: int(status) for status, action in rows} == ACTION_STATUSES
    _, job = yaml.safe_load_all(KUBERNETES)
    rules = {rule["action"]: rule for rule in job["spec"]["podFailurePolicy"]["rules"]}
    pod, codes = job["spec"]["template"]["spec"], rules["FailJob"]["onExitCodes"]
    assert codes["values"] == [ACTION_STATUSES["fix"]]
    # The API server asks for these two, which its schema cannot say.
    assert (pod["restartPolicy"], pod["containers"][0]["name"]) == ("Never", codes["containerName"])
    task = yaml.safe_load(SKYPILOT)
    recovered = task["resources"]["job_recovery"]["recover_on_exit_codes"]
    assert recovered == [ACTION_STATUSES["retry"], ACTION_STATUSES["exclude-host"]]
    [call] = parsed(task["run"].replace("\\\n", ""))
    assert call.params["exit_by_action"]


@pytest.mark.slow
@pytest.mark.cluster
def test_each_pod_gets_the_verdict_in_its_mounted_file_and_fails_the_job(nodes, train, tmp_path):
    train(BUG)
    _, job = yaml.safe_load_all(KUBERNETES)
    [container] = job["spec"]["template"]["spec"]["containers"]
    line = smaller(container["args"][0]).replace("/shared/", "").replace("/dev/term", "term")
    (tmp_path / "termination-log").touch()
    pods, logs = [], []
    for node in nodes(2):
        node.resolve("train-0.train", "10.77.0.1")
        logs.append(tmp_path / f"{node.name}.message")
        logs[-1].touch()
        mounted = ["sh", "-c", 'mount --bind "$0" termination-log && exec "$@"', logs[-1]]
        command = ["unshare", "-m", *mounted, *container["command"], line]
        pods.append(node.start(command, {"JOB_COMPLETION_INDEX": str(node.index)}))
    done = [pod.finish() for pod in pods]
    assert [each.returncode for each in done] == [ACTION_STATUSES["fix"]] * 2, done
    for message in (log.read_text() for log in logs):
        headline = " ".join(message.partition("[uncaught-exception]")[0].split())
        assert re.match(r"first fault: ValueError.* rank 1 .*node02", headline), message
        assert message.endswith("action: fix; the evidence is in runs/train\n")
        assert TOKEN not in message
