"""A real Slurm on namespace nodes. Its daemons run on those nodes, and end with them."""

from tests.cluster.commands import wait_for

CONFIG = """\
ClusterName=test
SlurmctldHost={first}
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
KillWait=5
NodeName={names} CPUs=4 RealMemory=2000
PartitionName=debug Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """Clients (`srun`, `sbatch`, `scancel`, `scontrol`) run on the first node."""

    def __init__(self, nodes, folder):
        self.nodes, self.folder = nodes, folder
        self.start, self.run, self.sh = nodes[0].start, nodes[0].run, nodes[0].sh
        nodes.env["SLURM_CONF"] = str(folder / "slurm.conf")
        names = [node.name for node in nodes]
        for name in ["state", *(f"spool-{name}" for name in names)]:
            (folder / name).mkdir()
        config = CONFIG.format(folder=folder, first=names[0], names=",".join(names))
        (folder / "slurm.conf").write_text(config)
        # `ip netns exec` hides the cgroups, and slurmd dies if it has to look for their version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self._start_munge()
        self.start(["slurmctld", "-D", "-c"])
        for node in nodes:
            node.start(["slurmd", "-D", "-N", node.name])
        idle = ["sinfo", "-h", "-t", "idle", "-o", "%D"]
        wait_for(lambda: self.run(idle).stdout.strip() == str(len(nodes)), "idle Slurm nodes")

    def _start_munge(self):
        self.sh(f"mungekey -c -f -k {self.folder}/munge.key")
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start(["munged", "-F", "-f", f"--socket={self.folder}/munge.sock", *files])
        wait_for((self.folder / "munge.sock").exists, "munged")

    def submit(self, script, *options):
        """Give `script` to sbatch, and return the job's id. It writes slurm-<id>.out."""
        done = self.run(["sbatch", "--parsable", *options, script])
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def wait(self, job):
        """Wait for the job to leave the queue, and give its last state, such as COMPLETED."""
        wait_for(lambda: not self.sh(f"squeue -h -j {job}"), f"the end of job {job}", timeout=140)
        return self.sh(f"squeue -h -t all -j {job} -o %T").strip()
