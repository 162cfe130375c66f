"""The entry point, confined as the manifest asks. No container engine runs, and the image is not built."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import yaml
from lab import DEPLOY, PATIENCE, children, eventually

FOLDER = DEPLOY / "container"
MANIFEST = (FOLDER / "gateway.yml").read_text()
POD = list(yaml.safe_load_all(MANIFEST))[-1]["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
DOCKERFILE = (FOLDER / "Dockerfile").read_text()
IMAGE_ENV = dict(re.findall(r"^ENV (\w+)=(\S+)", DOCKERFILE, re.M))
POD_ENV = {variable["name"]: variable["value"] for variable in CONTAINER["env"]}
SECRET, STATE = POD_ENV["PLAIT_TOKEN_FILE"], IMAGE_ENV["PLAIT_DIR"]
[VOLUME] = [mount["mountPath"] for mount in CONTAINER["volumeMounts"] if mount["name"] == "state"]

# As under a runtime, only the volume can be written, and no sysctl.
READ_ONLY = f"""
mkdir -p {VOLUME}
mount --bind {VOLUME} {VOLUME}
mount --bind /proc/sys /proc/sys
for folder in /proc/sys /etc /usr /var /run; do mount -o remount,bind,ro "$folder"; done
exec "$@"
"""


def container(*arguments):
    """A command that runs the entry point as a first process, with the manifest's capabilities."""
    added = "".join(f",+{name.lower()}" for name in CONTAINER["securityContext"]["capabilities"]["add"])
    return [
        *["unshare", "--pid", "--fork", "--mount-proc", "sh", "-ec", READ_ONLY, "sh"],
        *["setpriv", "--no-new-privs", f"--bounding-set=-all{added}", FOLDER / "entrypoint", *arguments],
    ]


def start(node, env):
    process = node.start(*container(), env=IMAGE_ENV | env)

    def ready():
        assert process.poll() is None, node.log()
        return node.run(*CONTAINER["readinessProbe"]["exec"]["command"], env=IMAGE_ENV, check=False).returncode == 0

    eventually("the probe passes", ready)
    return process


def first_process(process):
    return children(children(process.pid)[0])[0]


def stop(process):
    os.kill(first_process(process), signal.SIGTERM)
    assert process.wait(PATIENCE) == 0


def joins(hub):
    return len(hub.run("plait", "events", "--kind=joined", "--json").stdout.splitlines())


def test_a_gateway_joins_once_from_its_secret_and_carries_its_network(lab):
    hub, node = lab.hub(), lab.site("node", 2)
    neighbour = lab.lan(node, "10.96.0")
    node.run("sysctl", "-w", "net.ipv4.ip_forward=1")
    token = hub.run("plait", "invite", "cluster", "--route=10.96.0.0/24").stdout
    node.write(SECRET, token, "400")

    # The secret as it was, then spoilt, then deleted.
    for afterwards in ["true"], ["truncate", "--size=20", SECRET], ["rm", SECRET], ["true"]:
        process = start(node, POD_ENV)
        eventually("traffic passes", lambda: neighbour.reaches("10.213.0.1") and hub.reaches("10.96.0.9"))
        stop(process)
        node.run(*afterwards)
    assert joins(hub) == 1 and token.strip() not in node.log()


def test_a_group_joins_from_the_environment_and_again_after_removal(lab):
    hub, node = lab.hub(), lab.site("node", 2)
    token = hub.run("plait", "invite", "--reusable", "--routes-within=10.64.0.0/12").stdout.strip()
    env = {"PLAIT_TOKEN": token, "PLAIT_NAME": "worker-7", "PLAIT_ROUTES": "10.64.7.0/24, 10.64.8.0/24"}

    for expected in 1, 1, 2:
        if expected == 2:
            hub.run("plait", "remove", "worker-7")
        process = start(node, env)
        eventually("traffic passes", lambda: node.reaches("10.213.0.1"))
        for file in "environ", "cmdline":
            assert token not in Path(f"/proc/{first_process(process)}/{file}").read_text()
        site = json.loads(hub.run("plait", "sites", "--json").stdout)["sites"][1]
        assert (site["name"], site["routes"]) == ("worker-7", ["10.64.7.0/24", "10.64.8.0/24"])
        stop(process)
        assert joins(hub) == expected

    hub.run("plait", "down")
    stop(start(node, env))
    assert token not in node.log()


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({}, "holds no site"),
        (POD_ENV, "cannot read PLAIT_TOKEN_FILE"),
        (POD_ENV | {"PLAIT_TOKEN": "x"}, "not both"),
        ({"PLAIT_TOKEN": "nonsense"}, "token"),
        ({"PLAIT_TOKEN": "x", "PLAIT_ROUTES": "/e*;$(id)"}, "/e*;$(id)"),
    ],
)
def test_a_bad_environment_stops_it_with_the_cause(lab, env, complaint):
    done = lab.site("node", 2).run(*container(), env=IMAGE_ENV | env, check=False)
    assert done.returncode == 2 and complaint in done.stderr, done.stderr


def test_init_makes_an_authority_and_down_lifts_its_guards(lab):
    node = lab.site("node", 2)
    node.run(*container("init", "hub", "--endpoint=203.0.113.2:7443"), env=IMAGE_ENV)
    process = start(node, {})
    node.run("plait", "invite", "north", "--route=192.168.1.0/24", env=IMAGE_ENV)
    stop(process)
    routes = "ip", "route", "show", "table", "all"
    assert "unreachable 192.168.1.0/24" in node.run(*routes).stdout
    node.run(*container("down"), env=IMAGE_ENV)
    assert "192.168.1.0/24" not in node.run(*routes).stdout


def test_the_manifest_fits_the_schema_of_kubernetes(lab):
    validate = Path(sys.executable).parent / "kubernetes-validate", "--strict", "/run/gateway.yml"
    for text, valid in (MANIFEST, True), (MANIFEST.replace("hostNetwork", "hostNetworks"), False):
        lab.switch.write("/run/gateway.yml", text)
        done = lab.switch.run(*validate, check=False)
        assert (done.returncode == 0) == valid, done.stdout + done.stderr


def test_the_dockerfile_copies_what_exists_and_is_not_ignored():
    sources = [source for line in re.findall(r"^COPY (?!--)(.+) \S+$", DOCKERFILE, re.M) for source in line.split()]
    assert sources == re.findall(r"^!(.+)", (FOLDER / "Dockerfile.dockerignore").read_text(), re.M)
    assert all((DEPLOY.parent / source).exists() for source in sources)
    assert STATE == VOLUME
