"""Throwaway hosts. Each has its own network, processes and name, and its own copy of the system's folders."""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

DEPLOY = Path(__file__).resolve().parent.parent
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Only a failing test waits this long, so it can be generous to a loaded machine.
PATIENCE = 90

# The shell is the namespace's first process. It ends when its input closes, even if the tests are killed, and the
# kernel then ends everything else on the host.
BOOT = """
hostname "$2"
mount -t tmpfs tmpfs "$1"
for folder in etc usr var; do
    mkdir "$1/$folder" "$1/$folder.work"
    mount -t overlay overlay -o "lowerdir=/$folder,upperdir=$1/$folder,workdir=$1/$folder.work" "/$folder"
done
mount -t tmpfs -o mode=755 tmpfs /run
# As udev makes it. Where that does not run, the machine's own is root's alone.
mount -t tmpfs -o mode=755 tmpfs /dev/net
mknod -m 666 /dev/net/tun c 10 200
rm -rf /etc/plait /var/lib/plait /var/lib/man-db/auto-update /var/lib/apt/lists/*_* /var/cache/apt/*.bin
ip link set lo up
sysctl -qw net.ipv4.ip_forward=0
echo ready
read -r _ || true
"""


class Host:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        (folder / "layers").mkdir(parents=True)
        self.started: list[subprocess.Popen[bytes]] = []
        unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self.holder = subprocess.Popen(
            [*unshare, "bash", "-ec", BOOT, "boot", folder / "layers", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": PATH},
        )
        assert self.holder.stdout and self.holder.stdout.readline() == b"ready\n", "this needs root and overlayfs"
        self.pid = children(self.holder.pid)[0]

    def run(
        self, *command: str | Path, stdin: str = "", env: dict[str, str] | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            self.entered(command),
            input=stdin,
            env=environment(env),
            capture_output=True,
            text=True,
            timeout=5 * PATIENCE,
        )
        assert not check or done.returncode == 0, f"{self.name}: {command}\n{done.stdout[-4000:]}\n{done.stderr}"
        return done

    def start(self, *command: str | Path, env: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                self.entered(command), env=environment(env), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.started.append(process)
        return process

    def entered(self, command: tuple[str | Path, ...]) -> list[str | Path]:
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--pid", *command]

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def read(self, path: str) -> str:
        return self.run("cat", path).stdout

    def write(self, path: str, text: str, mode: str = "644") -> None:
        self.run("sh", "-c", 'mkdir -p "${1%/*}" && cat >"$1" && chmod "$2" "$1"', "sh", path, mode, stdin=text)

    def has(self, path: str) -> bool:
        return self.run("test", "-e", path, check=False).returncode == 0

    def reaches(self, address: str) -> bool:
        return self.run("ping", "-c1", "-W1", address, check=False).returncode == 0

    def simulate_systemd(self) -> None:
        self.write("/usr/local/sbin/systemctl", (DEPLOY / "tests/systemctl").read_text(), "755")

    def close(self) -> None:
        self.holder.communicate(timeout=PATIENCE)
        for process in self.started:
            process.wait(PATIENCE)


class Lab:
    """Hosts on one switch, 203.0.113.0/24, with no way out."""

    def __init__(self, folder: Path, program: Path) -> None:
        self.folder, self.program = folder, program
        self.hosts: list[Host] = []
        self.switch = self.host("switch")
        self.switch.run("ip", "link", "add", "wan", "up", "type", "bridge")

    def host(self, name: str, wan: int | None = None) -> Host:
        host = Host(name, self.folder / f"{len(self.hosts)}-{name}")
        self.hosts.append(host)
        if wan is not None:
            cable(self.switch, f"port{wan}", host, "wan0")
            self.switch.run("ip", "link", "set", f"port{wan}", "master", "wan")
            host.run("ip", "address", "add", f"203.0.113.{wan}/24", "dev", "wan0")
        return host

    def site(self, name: str, wan: int) -> Host:
        """A host that has the bare program."""
        host = self.host(name, wan)
        host.run("ln", "-sf", self.program, "/usr/bin/plait")
        return host

    def hub(self) -> Host:
        """A running authority, which is 10.213.0.1 in the tunnel."""
        hub = self.site("hub", 1)
        hub.run("plait", "init", "hub", "--endpoint", "203.0.113.1:7443")
        hub.start("plait", "up")
        hub.run("plait", "status", "--wait", f"{PATIENCE}s")
        return hub

    def lan(self, gateway: Host, prefix: str) -> Host:
        """A desk at PREFIX.9, behind the gateway at PREFIX.1."""
        link, desk = f"lan{len(self.hosts)}", self.host("desk")
        cable(gateway, link, desk, "eth0")
        gateway.run("ip", "address", "add", f"{prefix}.1/24", "dev", link)
        desk.run("ip", "address", "add", f"{prefix}.9/24", "dev", "eth0")
        desk.run("ip", "route", "add", "default", "via", f"{prefix}.1")
        return desk

    def close(self) -> None:
        for host in self.hosts:
            host.close()


def cable(one: Host, one_end: str, other: Host, other_end: str) -> None:
    ends = [one_end, "netns", str(one.pid), "type", "veth", "peer", "name", other_end, "netns", str(other.pid)]
    subprocess.run(["ip", "link", "add", *ends], check=True, env=environment(None))
    one.run("ip", "link", "set", one_end, "up")
    other.run("ip", "link", "set", other_end, "up")


def children(pid: int) -> list[int]:
    return [int(child) for child in subprocess.check_output(["pgrep", "-P", str(pid)]).split()]


def environment(extra: dict[str, str] | None) -> dict[str, str]:
    """Nothing of the caller's, so that no credential or proxy setting reaches a test."""
    cache = str(given("PYTHONPYCACHEPREFIX"))
    return {"PATH": PATH, "LANG": "C.UTF-8", "HOME": "/run", "PYTHONPYCACHEPREFIX": cache, **(extra or {})}


def eventually(what: str, look: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (seen := look()):
        assert time.monotonic() < deadline, f"never true: {what}"
        time.sleep(0.2)
    return seen


def given(name: str) -> Path:
    """A path that deploy/check passes on."""
    return Path(os.environ[name]).resolve()
