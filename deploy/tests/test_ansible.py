"""The role and its example inventory, over real SSH, with the real package. Only systemd is simulated."""

import json
import re
import sys
from pathlib import Path

import yaml
from lab import DEPLOY, eventually, given

# Notes each command line and each token, so that the test can look for the one in the other.
SPY = """#!/bin/bash
set -o pipefail
echo "$*" >>/run/commands
if [ "$1" = invite ]; then /usr/bin/plait "$@" | tee -a /run/tokens; else exec /usr/bin/plait "$@"; fi
"""
SSHD = """
HostKey /run/host
AuthorizedKeysFile /run/authorized
PasswordAuthentication no
StrictModes no
PidFile none
SetEnv PATH=/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/run
Subsystem sftp internal-sftp
"""


class Fleet:
    def __init__(self, lab, *names):
        self.lab, self.hosts, self.output = lab, {}, ""
        self.control = lab.host("control", 100)
        self.control.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/run/key")
        self.inventory = yaml.safe_load((DEPLOY / "ansible/inventory.example.yml").read_text())
        group = self.inventory["plait"]
        group["vars"] |= {
            "plait_package": str(given("TEST_PACKAGE")),
            "ansible_python_interpreter": "/usr/bin/python3",
            "ansible_become": False,
        }
        self.variables = group["hosts"] = {name: group["hosts"][name] for name in names}
        for name in names:
            self.provide(name)

    def provide(self, name):
        wan = sum(host.name in self.variables for host in self.lab.hosts) + 1
        host = self.hosts[name] = self.lab.host(name, wan)
        self.variables[name]["ansible_host"] = f"203.0.113.{wan}"
        host.simulate_systemd()
        host.write("/usr/local/sbin/plait", SPY, "755")
        host.write("/run/sshd/config", SSHD)
        host.write("/run/authorized", self.control.read("/run/key.pub"))
        host.run("sed", "-i", r"/^root:/s|:/root:.*|:/run:/bin/sh|", "/etc/passwd")
        host.run("sed", "-i", "s/^root:[^:]*/root:*/", "/etc/shadow")
        host.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/run/host")
        host.run("/usr/sbin/sshd", "-f", "/run/sshd/config")

    def play(self, *options, succeeds=True):
        """Runs the playbook, and gives each host and task that changed."""
        self.control.write("/run/inventory.json", json.dumps(self.inventory))
        settings = {
            "ANSIBLE_HOME": "/run/ansible",
            "ANSIBLE_SSH_CONTROL_PATH_DIR": "/run/control",
            "ANSIBLE_SSH_COMMON_ARGS": "-F none -o UserKnownHostsFile=/run/known -o StrictHostKeyChecking=accept-new",
            "ANSIBLE_PRIVATE_KEY_FILE": "/run/key",
            "ANSIBLE_PIPELINING": "1",
        }
        playbook = [Path(sys.executable).parent / "ansible-playbook", DEPLOY / "ansible/site.yml"]
        done = self.control.run(*playbook, "-i", "/run/inventory.json", *options, env=settings, check=succeeds)
        self.output = done.stdout + done.stderr
        assert (done.returncode == 0) == succeeds, self.output
        return {
            (host, task.partition("]")[0])
            for task in done.stdout.split("TASK [plait : ")[1:]
            for host in re.findall(r"^changed: \[(\w+)", task, re.M)
        }

    def sites(self):
        listing = json.loads(self.hosts["cloud"].run("plait", "sites", "--json").stdout)
        return {site["name"]: site for site in listing["sites"]}

    def state(self):
        files = "/etc/plait/plait.toml", "/run/plait.pid"
        return {name: [host.read(file) for file in files] for name, host in self.hosts.items()}


def test_a_fleet_is_built_and_then_changes_only_as_its_variables_do(lab):
    fleet = Fleet(lab, "cloud", "spare", "north")
    cloud, north = fleet.hosts["cloud"], fleet.hosts["north"]
    server, desk, annex = lab.lan(cloud, "10.20.0"), lab.lan(north, "192.168.1"), lab.lan(north, "192.168.7")
    # A mapping, and a network that Plait spells another way.
    fleet.variables["spare"]["plait_routes"] = ["10.77.2.0/24=192.168.9.0/24", "10.9.9.9"]

    assert ("north", "Show what would change") in fleet.play("--check", "--diff")
    for host in fleet.hosts.values():
        assert not any(map(host.has, ["/etc/plait", "/var/cache/plait.deb", "/etc/sysctl.d/90-plait.conf"]))
        assert host.read("/proc/sys/net/ipv4/ip_forward") == "0\n"

    assert {("spare", "Join the network"), ("north", "Join the network")} <= fleet.play("-vvv", "--diff")
    eventually("the LANs reach each other", lambda: desk.reaches("10.20.0.9") and server.reaches("192.168.1.9"))
    assert fleet.sites()["spare"]["hub"] and fleet.sites()["north"]["tags"] == ["branch"]
    assert north.run("systemctl", "is-enabled", "plait").stdout == "enabled\n"
    tokens = cloud.read("/run/tokens").split()
    records = [host.read(file) for host in fleet.hosts.values() for file in ("/run/commands", "/var/log/plait.log")]
    assert len(tokens) == 2 and not any(token in text for token in tokens for text in [fleet.output, *records])

    before = fleet.state()
    assert fleet.play() == set()
    assert fleet.state() == before

    fleet.variables["north"] |= {"plait_routes": ["192.168.7.0/24"], "plait_tags": ["shop"]}
    assert fleet.play("--check", "--limit=north") == {("north", "Show what would change")}
    assert fleet.state() == before
    tasks = "Add routes", "Remove routes", "Add tags", "Remove tags"
    assert fleet.play() == {("north", task) for task in tasks}
    eventually("the new LAN is reached", lambda: annex.reaches("10.20.0.9"))
    eventually("the old one is not", lambda: not server.reaches("192.168.1.9"))
    assert fleet.sites()["north"]["tags"] == ["shop"]
    after = fleet.state()
    assert after | {"cloud": before["cloud"]} == before and after["cloud"][1] == before["cloud"][1]


def test_a_running_fleet_survives_mistakes_and_mishaps(lab):
    fleet = Fleet(lab, "cloud", "north")
    cloud, north = fleet.hosts["cloud"], fleet.hosts["north"]
    fleet.play()
    # The other test covers the package, which is slow to look at.
    fleet.inventory["plait"]["vars"]["plait_package"] = ""

    for route, complaint in [("192.168.7.1/24", "host bits"), ("10.20.0.0/25", "cloud")]:
        fleet.variables["north"]["plait_routes"] = [route]
        assert fleet.play("--limit=north", succeeds=False) == set()
        assert re.search(f"^fatal: .*{complaint}", fleet.output, re.M)
        assert fleet.sites()["north"]["routes"] == ["192.168.1.0/24"]

    # The two swap networks, and each gets a setting: one needs a reload, and the other a restart.
    before = fleet.state()
    fleet.variables["cloud"] |= {"plait_routes": ["192.168.1.0/24"], "plait_settings": {"transit": True, "mesh": True}}
    fleet.variables["north"] |= {"plait_routes": ["10.20.0.0/24"], "plait_settings": {"metrics": "127.0.0.1:9743"}}
    tasks = "Write the settings", "Put changes into force", "Remove routes that are in the way", "Add routes"
    assert fleet.play() == {(host, task) for host in fleet.hosts for task in tasks}
    assert fleet.sites()["north"]["routes"] == ["10.20.0.0/24"] and fleet.state()["cloud"][1] == before["cloud"][1]
    assert 'site="north"' in north.run("curl", "-sf", "127.0.0.1:9743/metrics").stdout

    cloud.run("plait", "revoke", "north")
    assert fleet.play("--limit=north", succeeds=False) == set()
    assert "north is revoked" in fleet.output and fleet.sites()["north"]["state"] == "revoked"
    fleet.play("--limit=north", "-e", "plait_replace=true")
    eventually("it is back", lambda: north.reaches("10.213.0.1"))

    # Its address goes to another site meanwhile.
    cloud.run("plait", "remove", "north")
    cloud.run("plait", "invite", "south")
    fleet.play("--limit=north", "-e", "plait_replace=true")
    eventually("it has its new address", lambda: north.reaches("10.213.0.1") and cloud.reaches("10.213.0.3"))
    assert "10.213.0.2" not in north.run("ip", "address", "show", "plait0").stdout

    # As on a new machine.
    north.run("systemctl", "stop", "plait")
    north.run("find", "/etc/plait", "/var/lib/plait", "-mindepth", "1", "-delete")
    assert fleet.play("--limit=north", succeeds=False) == set()
    assert "no keys" in fleet.output
    fleet.play("--limit=north", "-e", "plait_replace=true")
    eventually("it is back", lambda: north.reaches("10.213.0.1"))
