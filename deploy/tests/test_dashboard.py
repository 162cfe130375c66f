"""The dashboard's queries, against a real Prometheus. Grafana is not run: `fill` does its work on the variables."""

import json
import math
import re
import time

import pytest
from lab import DEPLOY, Lab, eventually, given

DASHBOARD = json.loads((DEPLOY / "grafana/plait.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
QUERIES = [(panel, target) for panel in PANELS for target in panel["targets"]]
DAY = 86400

# One process runs them all, so that they share one fleet.
pytestmark = pytest.mark.xdist_group("dashboard")

CLIENT = """
for _ in $(seq 600); do
    curl -sk -m5 https://127.0.0.1:8443/-/ready
    curl -s -m5 http://127.0.0.1:8443/
    sleep 0.5
done >/dev/null
"""


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("dashboard"), given("TEST_PROGRAM"))
    try:
        yield busy_fleet(lab)
    finally:
        lab.close()


def busy_fleet(lab):
    """Two sites that overfill a link of 4 Mbit/s, a proxy, and one of each trouble that the overview lists."""
    hub, office, monitor = lab.site("hub", 1), lab.site("office", 2), lab.host("monitor", 3)
    file = "/etc/plait/plait.toml"
    metrics = r'/^\[site\]/a metrics = "0.0.0.0:9743"'
    # Forwarding is off, so this route brings a warning.
    hub.run("plait", "init", "hub", "--endpoint", "203.0.113.1:7443", "--route", "10.20.0.0/16")
    hub.run("sed", "-i", metrics, file)
    hub.run("sh", "-ec", 'for n in $(seq 48); do plait invite "absent$n"; done')
    token = hub.run("plait", "invite", "office.eu").stdout
    hub.start("plait", "up")
    eventually("the hub runs", lambda: hub.run("plait", "status", check=False).returncode == 0)
    office.run("plait", "join", "-", stdin=token)
    office.run("sed", "-i", "-e", metrics, "-e", '$a rate = "4mbit"', file)
    office.start("plait", "up")
    office.run("plait", "status", "--wait", "90s")
    hub.start("iperf3", "--server")
    eventually("iperf3 listens", lambda: hub.run("ss", "-Hltn", "sport", "5201").stdout)
    office.start("iperf3", "--client", "10.213.0.1", "--udp", "--bitrate=8M", "--length=1200", "--time=300")
    office.start("ping", "-i0.2", "-w300", "10.213.0.1")

    pem = "/run/proxy.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "/run/proxy.key"]
    monitor.run("openssl", "req", "-x509", *key, "-out", pem, "-days", "30", "-subj", "/CN=shop.example.com")
    ports = ["--listen=127.0.0.1:8443", "--to=127.0.0.1:9090", "--metrics=127.0.0.1:9744"]
    monitor.start(lab.program, "proxy", *ports, "--cert", pem, "--key", "/run/proxy.key")
    monitor.start("sh", "-c", CLIENT)

    def job(name, *targets):
        return {"job_name": name, "static_configs": [{"targets": targets}]}

    # A simulated fleet: the office is scraped under fifty names.
    fifty = {
        "job_name": "plait-fifty",
        "scrape_interval": "3s",
        "static_configs": [{"targets": ["203.0.113.2:9743"], "labels": {"instance": f"copy{n}"}} for n in range(50)],
        "metric_relabel_configs": [
            {"source_labels": ["site", "instance"], "regex": ".+;(.+)", "target_label": "site"},
        ],
    }
    jobs = [
        job("plait", "203.0.113.1:9743", "203.0.113.2:9743", "127.0.0.1:9"),
        job("plait-proxy", "127.0.0.1:9744"),
        job("other", "127.0.0.1:9"),
        fifty,
    ]
    monitor.write("/run/prometheus.yml", json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
    folders = ["--config.file=/run/prometheus.yml", "--storage.tsdb.path=/run/data"]
    monitor.start("prometheus", *folders, "--web.listen-address=127.0.0.1:9090")
    eventually("it is ready", lambda: not monitor.run("curl", "-sf", "127.0.0.1:9090/-/ready", check=False).returncode)
    prometheus = Prometheus(monitor)
    scraped = "count(count_over_time({__name__=~'plait_site_info|plait_proxy_reload_ok'}[5m]) >= 3) == 53"
    eventually("all are scraped", lambda: prometheus.ask("query", query=scraped)["result"])
    return prometheus


class Prometheus:
    def __init__(self, host):
        self.host = host

    def ask(self, path, **parameters):
        fields = [f for name, value in parameters.items() for f in ("--data-urlencode", f"{name}={value}")]
        answer = json.loads(self.host.run("curl", "-sSG", f"127.0.0.1:9090/api/v1/{path}", *fields).stdout)
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def variables(self, **chosen):
        """Asks for each variable's options in turn, and takes All for those that are not chosen."""
        values = {"__rate_interval": "30s", "__range": "300s"}
        for variable in DASHBOARD["templating"]["list"]:
            if variable["type"] != "query":
                continue
            name = variable["name"]
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            options = self.ask(f"label/{label}/values", **{"match[]": fill(selector, values)})
            picked = chosen.get(name, options)
            assert picked and set(picked) <= set(options), (name, options)
            if not variable["multi"]:
                values[name] = picked[0]
            elif name not in chosen and "allValue" in variable:
                values[name] = variable["allValue"]
            else:
                values[name] = "(" + "|".join(option.replace(".", r"\\.") for option in picked) + ")"
        return values

    def series(self, target, variables):
        """Each series' labels and last value."""
        query, now = fill(target["expr"], variables), time.time()
        if target.get("instant"):
            return [(s["metric"], float(s["value"][1])) for s in self.ask("query", query=query)["result"]]
        found = self.ask("query_range", query=query, start=now - 300, end=now, step=2)["result"]
        return [(s["metric"], float(s["values"][-1][1])) for s in found]

    def shown(self, kind, title, variables, label=None):
        """What the first query of the last such panel shows, by one label."""
        panel = [panel for panel in PANELS if (panel["type"], panel["title"]) == (kind, title)][-1]
        return {labels.get(label): value for labels, value in self.series(panel["targets"][0], variables)}


def fill(query, variables):
    return re.sub(r"\$(\w+)", lambda found: variables[found[1]], query)


TWO_SITES = ["plait", "plait-proxy"]


@pytest.mark.parametrize(
    "chosen",
    [
        {"site": ["hub"]},
        {"site": ["hub"], "job": TWO_SITES, "peer": ["office.eu"], "proxy": ["127.0.0.1:9744"]},
        {"site": ["office.eu"], "job": TWO_SITES},
    ],
    ids=["all", "one-peer", "branch"],
)
def test_every_query_returns_data_and_no_graph_is_crowded(prometheus, chosen):
    variables = prometheus.variables(**chosen)
    for panel, target in QUERIES:
        where = f"{panel['title']} {target['refId']}"
        series = eventually(f"{where} has data", lambda target=target: prometheus.series(target, variables))
        assert len(series) <= {"stat": 1, "timeseries": 10, "table": math.inf}[panel["type"]], where
        for labels, value in series:
            assert math.isfinite(value), where
            if panel["type"] == "timeseries":
                assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == set(labels), where
        if panel["type"] == "table":
            # Grafana joins a table's queries into rows only if they have the same labels.
            assert set(series[0][0]) == set(prometheus.series(panel["targets"][0], variables)[0][0]), where


def test_the_overview_names_what_is_wrong(prometheus):
    variables = prometheus.variables(job=TWO_SITES)
    eventually("two sites", lambda: prometheus.shown("stat", "Sites", variables) == {None: 2})
    eventually("48 down", lambda: prometheus.shown("stat", "Peers down", variables) == {None: 48})
    eventually("a warning", lambda: prometheus.shown("table", "Warnings", variables, "site") == {"hub": 1})
    silent = {"127.0.0.1:9": 0}
    eventually("one silent", lambda: prometheus.shown("table", "Not answering", variables, "instance") == silent)
    assert "other" not in prometheus.variables()["job"]


def test_the_figures_are_in_their_panels_units(prometheus):
    office = prometheus.variables(job=TWO_SITES, site=["office.eu"]) | {"__rate_interval": "5s"}
    hub = prometheus.variables(job=TWO_SITES, site=["hub"]) | {"__rate_interval": "5s"}

    def between(low, high, kind, title, variables, label=None, key=None):
        eventually(title, lambda: low < prometheus.shown(kind, title, variables, label).get(key, math.nan) < high)

    between(2e6, 5e6, "timeseries", "Sent, by site", hub, "site", "office.eu")
    between(2e6, 5e6, "timeseries", "Sent, by channel", office, "channel", "data")
    between(2e6, 5e6, "timeseries", "Received, by peer", hub, "peer", "office.eu")
    between(-1, 1e5, "timeseries", "Sent, by peer", hub, "peer", "office.eu")
    between(3e6, 5e6, "timeseries", "Pace", office, "path", "main")
    between(100, 900, "timeseries", "Drops, by reason", office, "reason", "queue")
    between(0, 20, "timeseries", "Failures", office, "reason", "handshake")
    between(89 * DAY, 91 * DAY, "stat", "Certificate expires in", office)
    between(29 * DAY, 31 * DAY, "table", "Proxies' certificates", office, "cert", "/run/proxy.pem")


def test_counters_and_nothing_else_are_taken_as_rates():
    for panel, target in QUERIES:
        for rate, metric in re.findall(r"(rate\()?(plait_\w+)", target["expr"]):
            assert bool(rate) == metric.endswith("_total"), panel["title"]
        assert target["expr"].startswith("8 * ") == ("_bytes_total" in target["expr"]), panel["title"]
        if panel["type"] != "table" and "_bytes_total" in target["expr"]:
            assert panel["fieldConfig"]["defaults"]["unit"] == "bps", panel["title"]
