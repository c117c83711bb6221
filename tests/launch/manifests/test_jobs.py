"""Manifests that must give no finding, those that are skipped, and the places that are quoted."""

from textwrap import indent

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from firstfault.launch.configs.tree import read_yaml
from firstfault.launch.inputs import source_from
from firstfault.launch.lint import lint_texts
from firstfault.launch.manifests.replicas import scalar
from firstfault.launch.recognise import is_launch_file
from tests.launch.manifests.samples import (
    C10D,
    STATIC,
    batch,
    indexed_job,
    job_set,
    manifest,
    pod,
    pytorch_job,
    sky_task,
    train_job,
)
from tests.launch.rules.platform_cases import CASES, RUN
from tests.launch.samples import CAUSES, choose, lint_files, serious

LOCAL = "[torchrun, --rdzv-backend=c10d, --rdzv-endpoint={}, train.py]"
RUNTIME = manifest(
    "ClusterTrainingRuntime",
    "mlPolicy: {numNodes: 1, torch: {}}\ntemplate:\n"
    + indent(job_set(pod("", shm="")).partition("{name: demo}\n")[2], "  "),
)


def leader_and_workers(nodes):
    command = f"[sh, -c, '{C10D.replace('2', str(nodes))}']"
    workers = job_set(pod(command)).partition("replicatedJobs:\n")[2]
    return job_set(pod(command)).replace(": 2", ": 1") + workers


SOUND = {
    "the operator's variables": pytorch_job(pod(RUN)),
    "an elastic job": pytorch_job(
        pod(RUN), "elasticPolicy: {minReplicas: 1, maxReplicas: 4}", master=""
    ),
    "WORLD_SIZE counts pods": pytorch_job(pod("[torchrun, --nnodes=$(WORLD_SIZE), train.py]")),
    "a master on localhost": pytorch_job(
        pod(LOCAL.format("head")), master=pod(LOCAL.format("localhost"))
    ),
    "accelerate under the operator": pytorch_job(
        pod("[accelerate, launch, --num_machines=1, --num_processes=4, train.py]")
    ),
    "placeholders": pytorch_job(
        pod("[torchrun, '--nnodes=${NODES}', '--master-port=<PORT>', train.py]"), workers="$N"
    ),
    "variables from a ConfigMap": job_set(
        pod(
            "[torchrun, --nnodes=$(NODES), --node-rank=$(JOB_COMPLETION_INDEX), train.py]",
            "envFrom: [{configMapRef: {name: other}}]",
        )
    ),
    "a sweep": indexed_job(pod("[torchrun, --standalone, train.py]")),
    "a job in each replica": job_set(pod(f"[sh, -c, '{C10D}']"), replicas=3),
    "a leader and its workers": leader_and_workers(3),
    "one node of several": indexed_job(pod(f"[sh, -c, '{STATIC} 1 t.py']"), "parallelism: 1"),
    "the first pod's name": job_set(
        pod(f"""[sh, -c, '{C10D.replace("head", "$(hostname | sed s/-1-/-0-/)")}']""")
    ),
    "an unread runtime": train_job(RUN, "resourcesPerNode: {limits: {nvidia.com/gpu: 8}}"),
    "a patch with no image": pytorch_job(pod(RUN, shm="")).replace("image: trainer", ""),
    "the host's shared memory": pytorch_job(
        pod(RUN, shm="").replace("containers:", "hostIPC: true\n    containers:")
    ),
    "a branch for each node": sky_task(
        f"if [ $SKYPILOT_NODE_RANK = 0 ]; then {STATIC} 0 t.py; else {STATIC} 1 t.py; fi"
    ),
    "a variable from the command line": sky_task(C10D.replace("2", "$N"), "envs: {N: null}"),
    "nodes from the command line": sky_task(C10D).replace("num_nodes: 2", ""),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_manifest_is_read_and_has_no_finding(name):
    report = lint_files({"job.yaml": SOUND[name]})
    assert serious(report) == []
    assert [each for each in report.skipped if each.what.startswith("job.yaml")] == []


@pytest.mark.parametrize(
    "script",
    [
        batch("PBS", ["-l select=4:ngpus=1"], "torchrun --nproc-per-node 4 train.py"),
        batch("PBS", ["-l select=2:ngpus=2", "-l place=pack"], "torchrun --nproc-per-node 4 t.py"),
        batch("PBS", ["-l select=1:ngpus=1+1:ngpus=8"], "torchrun --nproc-per-node 8 train.py"),
        batch("PBS", ["-l select=2:ngpus=4:mpiprocs=4"], f"mpirun -np 2 --map-by node {C10D}"),
        batch("PBS", ["-l select=2:ngpus=4:mpiprocs=4"], f"mpirun -pernode {C10D}"),
        batch(
            "PBS",
            ["-l select=2:ngpus=4"],
            f"for n in 0 1; do pbsdsh -n $n -- {STATIC} $n t.py & done",
        ),
        batch("PBS", ["-l select=${NODES}"], f"pbsdsh {C10D}"),
        batch("BSUB", ["-n 8", "-R span[ptile=4]"], f"for h in $H; do blaunch -z $h {C10D} & done"),
        batch(
            "BSUB",
            ["-n 4", "-R span[hosts=1]", "-gpu num=1/task"],
            "torchrun --nproc-per-node 4 t.py",
        ),
    ],
)
def test_a_sound_batch_script_has_no_finding(script):
    assert serious(lint_files({"job.sh": script})) == []


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (pytorch_job(pod(RUN), workers="{{ .Values.workers }}"), "a template"),
        ("{{- if .Values.on }}\n" + pytorch_job(pod(RUN)), "a template"),
        (pytorch_job(pod("", "args: [--epochs=1]")), "its image has the command"),
        (manifest("StatefulSet", pod(RUN)), "does not read the kind StatefulSet"),
        (RUNTIME, "checked with each TrainJob"),
        (sky_task("echo hello"), "no launch command"),
    ],
)
def test_what_is_not_understood_is_skipped_with_the_reason(text, why):
    report = lint_files({"job.yaml": text})
    assert (report.findings, report.passed) == ((), ())
    assert why in report.skipped[0].why


def test_bad_yaml_in_a_later_document_names_its_line():
    first = pytorch_job(pod(RUN))
    [finding] = lint_files({"job.yaml": f"{first}---\nkind: Job\nspec: a: b\n"}).findings
    assert (finding.id, finding.evidence[0].line) == ("bad-config-file", first.count("\n") + 3)


def test_the_pods_of_all_replicated_jobs_are_counted():
    assert ("node-count-differs", "error") in serious(lint_files({"a.yaml": leader_and_workers(4)}))


def test_a_train_job_takes_its_pod_from_the_runtime_in_another_file():
    job = train_job("[torchrun, --nproc-per-node=8, train.py]", runtime="demo")
    report = lint_files({"job.yaml": job, "runtime.yaml": RUNTIME}, paths=["."])
    assert {id for id, _ in serious(report)} == {"invalid-device-ordinal", "shm-too-small"}


def test_a_script_in_a_config_map_is_followed_and_quoted_at_its_line():
    script = "kind: ConfigMap\nmetadata: {name: code}\ndata:\n  go.sh: |\n    set -e\n"
    script += "    torchrun --standalone train.py\n---\n"
    template = pod("[bash, /code/go.sh]", gpus=1, shm="volumeMounts: [{name: a, mountPath: /code}]")
    template += "    volumes: [{name: a, configMap: {name: code}}]\n"
    [finding] = lint_files({"job.yaml": script + pytorch_job(template)}).findings
    assert (finding.id, finding.evidence[0].line) == ("master-address-wrong", 6)


def test_a_script_that_a_task_starts_is_checked_with_its_variables():
    files = {"job.yaml": sky_task("bash go.sh"), "go.sh": f"{STATIC} 0 train.py"}
    [finding] = [f for f in lint_files(files, paths=["."]).findings if f.severity == "error"]
    assert (finding.id, finding.evidence[0].file) == ("duplicate-node-rank", "go.sh")


def test_explain_still_reads_what_kubectl_prints_as_a_log():
    assert not is_launch_file("pod.yaml", b"kind: Pod\nstatus:\n  reason: Evicted\n")


@settings(derandomize=True, deadline=None)
@given(
    st.text("ab-$\\'\" \n#:", min_size=1, max_size=60),
    st.sampled_from([None, "'", '"', "|", ">"]),
    st.integers(8, 40),
)
def test_each_visible_character_of_a_scalar_knows_its_place(value, style, width):
    text = yaml.dump({"key": value}, default_style=style, width=width)
    word = scalar(read_yaml(source_from("a.yaml", text)).table["key"])
    assert word.text == value
    visible = [pair for pair in zip(word.text, word.origins, strict=True) if not pair[0].isspace()]
    assert all(origin.text.endswith(character) for character, origin in visible)
    starts = [origin.start for _, origin in visible]
    assert starts == sorted(set(starts))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.data())
def test_any_value_in_any_place_gives_a_report(data):
    texts = [choose(case.files["job.yaml"], True) for case in CASES if "job.yaml" in case.files]
    parent = document = yaml.safe_load(data.draw(st.sampled_from(texts)))
    while True:
        key = data.draw(
            st.sampled_from(list(parent if isinstance(parent, dict) else range(len(parent))))
        )
        if (
            not parent[key]
            or not isinstance(parent[key], dict | list)
            or not data.draw(st.integers(0, 5))
        ):
            break
        parent = parent[key]
    parent[key] = data.draw(
        st.sampled_from([None, "", 0, -1, 1.5, True, [], {}, [[]], [None], "$("])
    )
    report = lint_texts({"job.yaml": yaml.dump(document)}, CAUSES)
    assert report.findings or report.skipped or report.passed
