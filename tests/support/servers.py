"""Real servers on the loopback address, for `pytest_plugins = ["servers"]`. `.ci/servers` installs them.

PYTEST_DONT_REWRITE
"""

import contextlib
import getpass
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from maxtrn.tools.launch.cluster_file import read_cluster
from maxtrn.tools.launch.hosts import Host

_BUILD = Path(__file__).parents[2] / "build"
_PROGRAMS = Path(os.environ.get("MAXTRN_TEST_SERVERS") or _BUILD / "servers") / "bin"
_LLAMA_CPP = Path(os.environ.get("MAXTRN_TEST_LLAMA_CPP") or _BUILD / "llama.cpp") / "bin"

AWKWARD = 'a b it\'s "q" $HOME $(VALUE) $$ `id` \\n %j #x é\n#SBATCH --nodes=9\r\n#PBS -q x'
TOKEN = "hf_0123456789abcdefghij"
# A recipe that tells what its rank was given.
SHOWING = """
import json, os, sys, maxtrn

def get_config():
    with open(f"seen{os.environ.get('JAX_PROCESS_ID', '')}", "w") as file:
        json.dump({name: os.environ.get(name) for name in ("VALUE", "HF_TOKEN")}, file)
    print("token", os.environ.get("HF_TOKEN"), file=sys.stderr)
    return maxtrn.load_config("base")
"""


def needs(name, *, root=False):
    """The path of a program. Without it the test skips, except in CI."""
    installed = _LLAMA_CPP if name.startswith("llama-") else _PROGRAMS
    path = shutil.which(name, path=f"{installed}:{os.environ['PATH']}:/usr/sbin")
    if not path or (root and os.geteuid()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}{' as root' * root}; see .ci/servers")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=600):
    """Waits for a true value, and gives it."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause := min(1, 1.2 * pause))
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def scratch():
    """A folder with a short path, which a socket needs."""
    with tempfile.TemporaryDirectory(prefix="mx", dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextlib.contextmanager
def serving(argv, log, ready, **options):
    """A server, once `ready` (a function, or a port) says so. It goes with all that it has started."""

    def is_ready():
        assert server.poll() is None, log.read_text()
        if callable(ready):
            return ready()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ready)) == 0

    with log.open("w") as file:
        server = psutil.Popen(list(map(str, argv)), stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)
    try:
        until(is_ready)
        yield server
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


@pytest.fixture(scope="module")
def ssh_cluster_file():
    """A CVS cluster file of two sshd. Its `env_vars` give the hosts this process's caches, and keep them on the CPU."""
    sshd, keygen = needs("sshd"), needs("ssh-keygen")
    with scratch() as folder, contextlib.ExitStack() as stack:
        for name in ("host", "id"):
            subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
        # An empty home, so that no start-up file of the user's runs.
        (folder / "config").write_text(
            f"ListenAddress 127.0.0.1\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/id.pub\nStrictModes no\n"
            f"PasswordAuthentication no\nPidFile none\nSetEnv HOME={folder}\n"
        )
        if not os.geteuid():
            os.makedirs("/run/sshd", exist_ok=True)
        names = []
        for _ in range(2):
            port = free_port()
            argv = [sshd, "-D", "-e", "-f", folder / "config", "-p", port]
            stack.enter_context(serving(argv, folder / f"{port}.log", port))
            names.append(f"127.0.0.1:{port}")
            with (folder / "known").open("a") as known:
                known.write(f"[127.0.0.1]:{port},[localhost]:{port} {(folder / 'host.pub').read_text()}")
        kept = r"MAXTRN_CACHE|JAX_\w+|XLA_FLAGS|OPENBLAS_NUM_THREADS|AWS_EC2_METADATA_DISABLED|PYTHONPATH"
        cluster = {
            "username": getpass.getuser(),
            "priv_key_file": str(folder / "id"),
            "ssh_options": [f"UserKnownHostsFile={folder}/known", "KexAlgorithms=curve25519-sha256"],
            "head_node_dict": {"mgmt_ip": names[0]},
            "env_vars": {name: value for name, value in os.environ.items() if re.fullmatch(kept, name)},
            "node_dict": {name: {"bmc_ip": "NA", "vpc_ip": "127.0.0.1"} for name in names},
        }
        (folder / "cluster.json").write_text(json.dumps(cluster, indent=2))
        yield folder / "cluster.json"


@pytest.fixture(scope="module")
def ssh_hosts(ssh_cluster_file):
    return read_cluster(ssh_cluster_file).hosts


class Podman:
    """`image` holds a shell and a few tools of this machine. With `mounts`, it has all its programs, Python too.

    `env` points Podman at a store of the tests' own: give it to a `Host`, or to a command.
    """

    image = "localhost/maxtrn-test"
    mounts = ("/usr:/usr:ro",)

    def __init__(self, folder):
        self.program = needs("podman", root=True)
        self.env = {"CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf", "CONTAINERS_CONF": f"{folder}/containers.conf"}
        self.host = Host("localhost", via="local", address="127.0.0.1", env=self.env)
        (folder / "storage.conf").write_text(
            f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'
        )
        (folder / "containers.conf").write_text(
            f'[containers]\ndefault_ulimits = []\n[network]\nnetwork_config_dir = "{folder}/network"\n'
            '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\npull_policy = "never"\n'
            f'runtime = "{needs("runc")}"\ntmp_dir = "{folder}/tmp"\n'
        )
        root = folder / "root"
        for name in ("bin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        (root / "tmp").mkdir()
        tools = [f"/usr/bin/{name}" for name in ("sh", "cat", "sleep", "tar", "mkdir", "dirname", "printf", "true")]
        libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *tools], text=True))
        for file in {*tools, *libraries}:
            (root / file[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, root / file[1:])
        self("import", "--change=ENV PATH=/usr/bin", shutil.make_archive(root, "tar", root), self.image)

    def __call__(self, *arguments):
        done = subprocess.run([self.program, *arguments], env=os.environ | self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def containers(self):
        return self("ps", "--all", "--format={{.Names}}").split()


@pytest.fixture(scope="module")
def podman():
    with scratch() as folder:
        found = Podman(folder)
        yield found
        found("rm", "--all", "--force", "--time=0")


def output_of(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def slurm():
    """Two nodes, n1 and n2. Slurm's commands find them while the fixture lasts."""
    munged, controller, daemon = (needs(name, root=True) for name in ("munged", "slurmctld", "slurmd"))
    with scratch() as folder, contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        nodes = {name: free_port() for name in ("n1", "n2")}
        settings = {
            **{"ClusterName": "test", "SlurmctldHost": "localhost(127.0.0.1)", "SlurmctldPort": (port := free_port())},
            **{"SlurmUser": "root", "AuthInfo": f"socket={folder}/munge,cred_expire=5", "MailProg": "/bin/true"},
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            **{"StateSaveLocation": folder / "state", "SlurmctldPidFile": folder / "pid"},
            **{"SlurmdSpoolDir": folder / "spool-%n", "SlurmdPidFile": folder / "%n.pid"},
            **{"ProctrackType": "proctrack/linuxproc", "TaskPlugin": "task/none", "KillWait": 20, "MessageTimeout": 60},
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += [f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={nodes[name]}" for name in nodes]
        (folder / "slurm.conf").write_text("\n".join([*lines, "PartitionName=p Nodes=ALL Default=YES", ""]))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{kind}={folder}/{name}" for kind, name in (("key-file", "key"), ("socket", "munge"))]
        files += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("pid", "seed")]
        stack.enter_context(serving([munged, "-F", *files], folder / "munge.log", (folder / "munge").exists))
        stack.enter_context(serving([controller, "-D"], folder / "controller.log", port))
        for name, port in nodes.items():
            stack.enter_context(serving([daemon, "-D", "-N", name], folder / f"{name}.log", port))
        until(lambda: output_of("sinfo", "--noheader", "--format=%D %T").split() == ["2", "idle"])
        yield
        output_of("scancel", "--partition=p")
        until(lambda: not output_of("squeue", "--noheader"))


@pytest.fixture(scope="module")
def kubectl():
    """An API server with the Job controller and no nodes. `kubectl` on PATH finds it while the fixture lasts."""
    names = "etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl"
    etcd, server, manager, client, openssl = map(needs, names)
    with scratch() as folder, contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        store, peers, port = (free_port() for _ in range(3))
        urls = [f"--{use}-client-urls=http://127.0.0.1:{store}" for use in ("listen", "advertise")]
        urls += [f"--{use}-peer-urls=http://127.0.0.1:{peers}" for use in ("listen", "initial-advertise")]
        urls += [f"--initial-cluster=default=http://127.0.0.1:{peers}"]
        stack.enter_context(serving([etcd, f"--data-dir={folder}/etcd", *urls], folder / "etcd.log", store))
        output_of(openssl, "genrsa", "-out", folder / "key", 2048)
        (folder / "tokens").write_text("test,admin,1,system:masters\n")
        place = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
        config = {
            **{"apiVersion": "v1", "kind": "Config", "current-context": "test"},
            "clusters": [{"name": "test", "cluster": place}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        (folder / "config").write_text(json.dumps(config))
        for name, value in {"KUBECONFIG": folder / "config", "KUBECACHEDIR": folder / "cache"}.items():
            patch.setenv(name, str(value))
        patch.setenv("PATH", str(Path(client).parent), prepend=":")
        argv = [
            *(server, f"--etcd-servers=http://127.0.0.1:{store}", f"--secure-port={port}", f"--cert-dir={folder}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--service-account-{kind}-file={folder}/key" for kind in ("key", "signing-key")),
            *("--service-account-issuer=https://localhost", "--service-cluster-ip-range=10.0.0.0/24"),
            *(f"--token-auth-file={folder}/tokens", "--disable-admission-plugins=ServiceAccount"),
        ]
        stack.enter_context(serving(argv, folder / "server.log", port))
        asking = [client, "get", "namespace", "default"]
        until(lambda: time.sleep(0.5) or not subprocess.run(asking, capture_output=True).returncode)
        argv = [
            manager,
            f"--kubeconfig={folder}/config",
            "--controllers=job",
            "--leader-elect=false",
            "--secure-port=0",
        ]
        stack.enter_context(serving(argv, folder / "manager.log", lambda: True))
        yield lambda *arguments: output_of(client, *arguments)


def two_processes(folder, *arguments, second_also=()):
    """Runs Python as two processes of one job. Returns the exit status, standard output and standard error of each."""
    address = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        started = []
        for rank in "01":
            joining = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": rank}
            files = {name: stack.enter_context((folder / f"{name}{rank}").open("w+")) for name in ("stdout", "stderr")}
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments), *second_also * int(rank)], env=os.environ | joining, **files
            )
            stack.callback(process.kill)
            started.append(process)
        statuses = [process.wait(600) for process in started]
    return [
        (status, *((folder / f"std{name}{rank}").read_text() for name in ("out", "err")))
        for rank, status in enumerate(statuses)
    ]
