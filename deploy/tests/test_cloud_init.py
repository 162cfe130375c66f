"""The example's schema, by cloud-init itself. The test then writes its files and runs its script, as a boot would."""

import json

import yaml
from lab import DEPLOY, PATIENCE, eventually, given

USER_DATA = (DEPLOY / "cloud-init/user-data.yml").read_text()
SCRIPT = "/var/lib/cloud/scripts/per-boot/plait"


def instance(lab, user_data):
    host = lab.host("worker-7", 2)
    host.run("dpkg", "--install", given("TEST_PACKAGE"))
    host.simulate_systemd()
    for file in yaml.safe_load(user_data)["write_files"]:
        host.write(file["path"], file["content"], file["permissions"])
    return host


def test_it_fits_the_schema(lab):
    root = given("TEST_CLOUD_INIT")
    schema = root / "usr/bin/cloud-init", "schema", "--config-file", "/run/user-data"
    for text, valid in (USER_DATA, True), (USER_DATA.replace("permissions", "permission"), False):
        lab.switch.write("/run/user-data", text)
        done = lab.switch.run(*schema, env={"PYTHONPATH": f"{root}/usr/lib/python3/dist-packages"}, check=False)
        assert (done.returncode == 0) == valid, done.stdout + done.stderr


def test_an_instance_waits_for_the_hub_joins_once_and_comes_back_after_removal(lab):
    hub = lab.hub()
    [invite] = [line.partition(": ")[2] for line in USER_DATA.splitlines() if "plait invite" in line]
    token = hub.run(*invite.split()).stdout.strip()
    worker = instance(lab, USER_DATA.replace("PASTE-THE-TOKEN-HERE", token))

    def boot():
        assert worker.start(SCRIPT).wait(PATIENCE) == 0, worker.log()
        eventually("traffic passes", lambda: worker.reaches("10.213.0.1"))
        return json.loads(hub.run("plait", "tokens", "--json").stdout)["tokens"][0]["used"]

    hub.run("plait", "down")
    first = worker.start(SCRIPT)
    eventually("the first try fails", lambda: "cannot join" in worker.log())
    hub.start("plait", "up")
    assert first.wait(PATIENCE) == 0, worker.log()
    assert boot() == 1
    site = json.loads(hub.run("plait", "sites", "--json").stdout)["sites"][1]
    assert (site["name"], site["tags"], site["ephemeral"]) == ("worker-7", ["worker"], 600)

    worker.run("systemctl", "stop", "plait")
    hub.run("plait", "remove", "worker-7")
    assert boot() == 2
    assert token not in worker.log() + worker.read("/var/log/plait.log")
    assert worker.run(
        "setpriv", "--reuid=plait", "--regid=plait", "--clear-groups", "cat", "/etc/plait/token", check=False
    ).returncode


def test_a_forgotten_token_fails_at_once(lab):
    worker = instance(lab, USER_DATA)
    done = worker.run(SCRIPT, check=False)
    assert done.returncode == 2 and done.stderr.count("plait: ") == 1 and "token" in done.stderr
    assert not worker.has("/run/plait.pid")


def test_the_script_passes_shellcheck(lab):
    [script] = [file["content"] for file in yaml.safe_load(USER_DATA)["write_files"] if file["path"] == SCRIPT]
    done = lab.switch.run("shellcheck", "-", stdin=script, check=False)
    assert done.returncode == 0, done.stdout
