"""Drills with many kills, two network namespaces and a real Slurm cluster on this host. `make cluster-check`."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import (
    ACCELERATE,
    REPOSITORY,
    assert_same_state,
    checkpoints_of,
    environment,
    flags,
    kill_and_resume,
    launcher,
    metrics_of,
    run,
    start,
    wait_until,
)

pytestmark = pytest.mark.cluster
MAIN = str(REPOSITORY / "trainer" / "main.py")
PARITY = {"network.batch_norm": "frozen", "network.std": 0.02, "optim.name": "sgd", "optim.lr": 0.003, "steps": 4}

SLURM_CONF = """\
ClusterName=drill
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


def require(*programs):
    if os.geteuid() != 0 or not all(map(shutil.which, programs)):
        pytest.skip(f"needs root and {', '.join(programs)}")


@pytest.fixture
def hosts():
    """Two network namespaces joined by a cable, and reaching nothing else."""
    require("ip")
    names = [f"conceptshift-{os.getpid()}-{side}" for side in "ab"]
    try:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
        subprocess.run(f"ip -n {names[0]} link add e0 type veth peer name e0 netns {names[1]}".split(), check=True)
        for number, name in enumerate(names, 1):
            for words in (f"addr add 192.0.2.{number}/24 dev e0", "link set e0 up", "link set lo up"):
                subprocess.run(["ip", "-n", name, *words.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_twenty_kills_change_no_bit(task, tmp_path):
    in_mid_save = kill_and_resume(task, tmp_path / "one", lambda: [sys.executable, MAIN], kills=16, seed=1)
    in_mid_save += kill_and_resume(task, tmp_path / "two", lambda: [*launcher("cpu", 2), MAIN], kills=4, seed=2)
    assert metrics_of(tmp_path / "two" / "broken")["engine"] == "ddp"
    print(f"{in_mid_save} of 20 kills left a checkpoint half written")
    assert in_mid_save >= 10


@pytest.mark.parametrize(("settings", "engine", "processes"), [("multi_node", "ddp", 4), ("zero2", "zero2", 2)])
def test_two_nodes_equal_one_process(task, tmp_path, hosts, settings, engine, processes):
    command = [*ACCELERATE, f"--config_file={REPOSITORY}/launch/{settings}.yaml", f"--num_processes={processes}"]
    command += ["--num_machines=2", "--main_process_ip=192.0.2.1", "--main_process_port=29500"]
    arguments, log = flags(task, tmp_path / "nodes", PARITY), tmp_path / "log"
    # Each node has its own empty cache, and all its ranks want the same data packed at once.
    jobs = [
        start(
            [*host, *command, f"--machine_rank={number}", MAIN, *arguments],
            log,
            GLOO_SOCKET_IFNAME="e0",
            CONCEPTSHIFT_DATA_CACHE=str(tmp_path / f"cache-{number}"),
        )
        for number, host in enumerate(hosts)
    ]
    assert [job.wait(timeout=900) for job in jobs] == [0, 0], log.read_text()
    metrics = metrics_of(tmp_path / "nodes")
    assert (metrics["engine"], metrics["world_size"]) == (engine, processes)
    run(task, tmp_path / "one", PARITY)
    assert_same_state(tmp_path / "nodes", tmp_path / "one", 1e-5)


@pytest.fixture
def slurm(hosts, tmp_path_factory):
    """Runs a command against a two-node cluster that lives in one of the namespaces."""
    require("slurmctld", "slurmd", "sbatch", "munged")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path, "GLOO_SOCKET_IFNAME": "lo"}

    def call(*command, check=True):
        options = {"env": environment(**variables), "cwd": folder, "capture_output": True, "text": True}
        return subprocess.run([*hosts[0], *map(str, command)], check=check, **options).stdout.strip()

    call("mungekey", "-c", "-k", folder / "key")
    files = [f"--{name}={folder}/{file}" for name, file in (("key-file", "key"), ("socket", "munge.sock"))]
    files += [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "seed")]
    daemons = [start([*hosts[0], "munged", "-F", "-f", *files], folder / "log")]
    try:
        wait_until((folder / "munge.sock").exists, daemons[0], folder / "log")
        for command in ("slurmctld -D -c", "slurmd -D -N n1", "slurmd -D -N n2"):
            daemons.append(start([*hosts[0], *command.split()], folder / "log", **variables))
        wait_until(lambda: call("sinfo", "-ho", "%D %t", check=False) == "2 idle", daemons[1], folder / "log", 120)
        yield call
    finally:
        call("scancel", "--user=root", check=False)
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def test_the_slurm_job_checkpoints_requeues_and_finishes(task, tmp_path, slurm):
    settings = {"steps": 150, "checkpoint_every": 10}
    run_dir, log = tmp_path / "a job's $folder", tmp_path / "slurm.out"
    script = REPOSITORY / "launch" / "job.sbatch"
    job = slurm("sbatch", "--parsable", "--nodes=2", f"--output={log}", script, *flags(task, run_dir, settings))

    def wait_for(condition):
        deadline = time.monotonic() + 600
        while not condition(state := slurm("scontrol", "show", "job", job)):
            assert "FAILED" not in state and time.monotonic() < deadline, state + log.read_text()
            time.sleep(0.2)

    wait_for(lambda _: checkpoints_of(run_dir))
    slurm("scancel", "--batch", "--signal=USR1", job)  # what Slurm sends ahead of the time limit
    wait_for(lambda state: "Restarts=1" in state and "JobState=PENDING" in state)
    stopped_at = int(checkpoints_of(run_dir)[-1].name.removeprefix("step-"))
    # Slurm refuses a job that starts again in the very second in which it was ended.
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")
    wait_for(lambda state: "JobState=COMPLETED" in state)

    metrics = metrics_of(run_dir)
    assert (metrics["engine"], metrics["world_size"], metrics["resumed_from_step"]) == ("ddp", 2, stopped_at)
    assert stopped_at < 150
    unbroken = start([*launcher("cpu", 2), MAIN, *flags(task, tmp_path / "unbroken", settings)], log)
    assert unbroken.wait(timeout=900) == 0
    assert_same_state(run_dir, tmp_path / "unbroken")
