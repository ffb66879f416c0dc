"""Controls the temporary Slurm cluster of scripts/slurm-lab, for the tests, the chaos run and the benchmarks."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

CLUSTER_SCRIPT = Path(__file__).with_name("slurm-lab")
# "advisor" (the Optuna process) and "sentinel" (the recovery job) are the role arguments of hopt.boot.
PROCESS_ROLES = ("worker", "srun", "runner", "attempt", "advisor", "sentinel")


def is_cluster_supported():
    return os.geteuid() == 0 and shutil.which("slurmctld") is not None


def wait_until(condition, timeout_s=180, description=None):
    """Poll ``condition()`` and return its first truthy result. Raise TimeoutError after ``timeout_s``."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            if description is None:
                description = f"the condition at {condition.__code__.co_filename}:{condition.__code__.co_firstlineno}"
            raise TimeoutError(f"Timed out after {timeout_s} s waiting for {description}")
        time.sleep(0.1)
    return result


class SlurmTestCluster:
    """A Slurm cluster on loopback. ``environment`` holds the variables that point Slurm's commands at it."""

    def __init__(self, node_count=4, extra_config="", has_accounting=False):
        self.directory = Path(tempfile.mkdtemp(prefix="hopt-lab-"))
        self.environment = {
            "SLURM_CONF": str(self.directory / "slurm.conf"),
            "MODULEPATH": str(self.directory / "modules"),
        }
        script_options = {"NODES": str(node_count), "EXTRA_CONF": extra_config, "ACCOUNTING": "1" * has_accounting}
        self._port_lock, first_port = _reserve_ports(node_count + 3)
        try:
            subprocess.run(
                [CLUSTER_SCRIPT, "up", self.directory, str(first_port)],
                env=os.environ | script_options,
                check=True,
                stdout=subprocess.DEVNULL,
            )
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        subprocess.run([CLUSTER_SCRIPT, "down", self.directory], check=False)
        shutil.rmtree(self.directory, ignore_errors=True)
        self._port_lock.close()

    def run_command(self, *argv, check=True):
        """Run the Slurm command ``argv`` against this cluster and return its stdout."""
        result = subprocess.run(
            list(map(str, argv)), env=os.environ | self.environment, capture_output=True, text=True, cwd=self.directory
        )
        if check and result.returncode:
            raise RuntimeError(f"{argv} exited with status {result.returncode}: {result.stderr}")
        return result.stdout.strip()

    def list_jobs(self, *squeue_options, output_format="%i"):
        """Return one line of squeue output, in ``output_format``, for each job or array task."""
        return self.run_command("squeue", "-h", "-r", "-o", output_format, *squeue_options).splitlines()

    def get_job_info(self, job_id):
        """Return the fields of ``scontrol show job`` for ``job_id`` as a dict."""
        output = self.run_command("scontrol", "-o", "show", "job", job_id)
        return dict(field.partition("=")[::2] for field in output.split())

    def read_mails(self):
        return (self.directory / "mail.log").read_text().splitlines()

    def wait_for_empty_queue(self):
        """Wait until no job is queued and Slurm has delivered all mail, then return the mails."""
        try:
            wait_until(lambda: not self.list_jobs())
        except TimeoutError:
            raise TimeoutError(f"The queue still has jobs: {self.list_jobs(output_format='%i %T %r %N')}") from None
        # Slurm sends mail asynchronously. Once this barrier job's mail arrives, all earlier mail has been sent.
        self.run_command("sbatch", "--mail-type=END", "--mail-user=barrier", "-o", "/dev/null", "--wrap", "true")
        wait_until(lambda: any(mail.endswith(" barrier") for mail in self.read_mails()))
        mails = [mail for mail in self.read_mails() if not mail.endswith(" barrier")]
        (self.directory / "mail.log").write_text("".join(f"{mail}\n" for mail in mails))
        return mails

    def preempt_node(self, node):
        """Preempt every job on ``node`` by submitting an exclusive job to the highest-priority partition."""
        self.run_command(
            "sbatch", "-p", "urgent", "--exclusive", "-w", node, "-J", "urgent", "-o", "/dev/null", "--wrap", "true"
        )

    def set_node_down(self, node):
        for state in ("drain", "down"):  # Without DRAIN, ReturnToService=2 resumes the node immediately.
            self.run_command("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=test")

    def restart_node(self, node):
        self.set_node_down(node)
        if is_process_alive(pid := int((self.directory / "run" / f"node-{node}.pid").read_text())):
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: not is_process_alive(pid))
        subprocess.run(["slurmd", "-N", node], env=os.environ | self.environment, check=True)
        self.run_command("scontrol", "update", f"NodeName={node}", "State=resume", check=False)

    def signal_controller(self, signal_number):
        """Send ``signal_number`` to slurmctld and return its process id."""
        pid = int((self.directory / "run" / "slurmctld.pid").read_text())
        os.kill(pid, signal_number)
        return pid

    def stop_controller(self):
        pid = self.signal_controller(signal.SIGTERM)
        wait_until(lambda: not is_process_alive(pid))

    def start_controller(self):
        subprocess.run(["slurmctld"], env=os.environ | self.environment, check=True)
        wait_until(lambda: "UP" in self.run_command("scontrol", "ping", check=False))

    def reset(self):
        """Cancel all jobs, resume all nodes and clear the mail log."""
        self.run_command("scancel", "--user", os.geteuid())
        self.run_command("scontrol", "update", "NodeName=ALL", "State=resume", check=False)
        self.wait_for_empty_queue()
        (self.directory / "mail.log").write_text("")


def _reserve_ports(port_count):
    """Find ``port_count`` consecutive free ports, and return a lock socket and the first port.

    The socket is bound to the port below the range, which keeps other test clusters from choosing the same range.
    """
    while True:
        lock_socket, first_port = socket.socket(), random.SystemRandom().randrange(10_000, 19_000, 300)
        with contextlib.suppress(OSError):
            lock_socket.bind(("127.0.0.1", first_port - 1))
            for port in range(first_port, first_port + port_count):
                socket.create_server(("127.0.0.1", port)).close()
            return lock_socket, first_port
        lock_socket.close()


def is_process_alive(pid):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def find_study_processes(study_path):
    """Return hopt's running processes for the study at ``study_path``, keyed by role."""
    processes_by_role = {role: [] for role in PROCESS_ROLES}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            argv = process.cmdline()
            if str(study_path) in argv[1:] and (role := argv[argv.index(str(study_path)) - 1]) in processes_by_role:
                if process.name() == "srun":
                    role = "srun"
                elif role == "runner" and process.parent().cmdline() == argv:
                    role = "attempt"  # An attempt is a fork of its runner, so both have the same argv.
                processes_by_role[role].append(process)
    return processes_by_role
