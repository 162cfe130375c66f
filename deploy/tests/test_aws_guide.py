"""The `aws` commands of docs/cloud.md, as printed, against moto: a simulated AWS, on a host with only loopback."""

import json
import re
import sys
from pathlib import Path

import pytest
from lab import DEPLOY, PATH, eventually

GUIDE = (DEPLOY.parent / "docs/cloud.md").read_text()
BLOCKS = [block for block in re.findall(r"^```sh\n(.*?)^```", GUIDE, re.M | re.S) if "aws ec2" in block]
TOOLS = Path(sys.executable).parent
ENV = {
    "PATH": f"{TOOLS}:{PATH}",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:5000",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture
def host(lab):
    host = lab.host("admin")
    host.start("moto_server", "--host=127.0.0.1", "--port=5000", env=ENV | {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"})
    eventually("moto listens", lambda: host.run("ss", "-Hltn", "sport", "5000").stdout)
    return host


def test_the_guide_opens_the_port_and_routes_the_office(host):
    def ec2(command):
        return json.loads(host.run("aws", "ec2", *command.split(), env=ENV).stdout)

    vpc = ec2("create-vpc --cidr-block 10.20.0.0/16 --query Vpc.VpcId")
    subnet = ec2(f"create-subnet --vpc-id {vpc} --cidr-block 10.20.0.0/24 --query Subnet.SubnetId")
    ec2(f"create-route-table --vpc-id {vpc}")
    group, servers = (
        ec2(f"create-security-group --vpc-id {vpc} --group-name {name} --description {name} --query GroupId")
        for name in ("gateway", "servers")
    )
    place = f"--subnet-id {subnet} --security-group-ids {group} --private-ip-address 10.20.0.10"
    [instance] = ec2(f"run-instances --image-id ami-12345678 {place} --query Instances")
    interface = instance["NetworkInterfaces"][0]["NetworkInterfaceId"]

    assert sum(block.count("aws ec2") for block in BLOCKS) == GUIDE.count("aws ec2")
    reader = {"INSTANCE": instance["InstanceId"], "SERVERS": servers}
    host.run("sh", "-euc", "".join(BLOCKS), env=ENV | reader)

    admitted = {group: set(), servers: set()}
    for found in ec2(f"describe-security-groups --group-ids {group} {servers} --query SecurityGroups"):
        for rule in found["IpPermissions"]:
            ports = rule["IpProtocol"], rule.get("FromPort"), rule.get("ToPort")
            admitted[found["GroupId"]] |= {(*ports, source["CidrIp"]) for source in rule["IpRanges"]}
    assert admitted == {
        group: {("tcp", 7443, 7443, "0.0.0.0/0"), ("udp", 7443, 7443, "0.0.0.0/0"), ("-1", None, None, "10.20.0.0/16")},
        servers: {("tcp", 5432, 5432, "192.168.1.0/24")},
    }
    [found] = ec2(f"describe-network-interfaces --network-interface-ids {interface} --query NetworkInterfaces")
    assert found["SourceDestCheck"] is False
    routed = [
        {route["DestinationCidrBlock"] for route in table["Routes"] if route.get("NetworkInterfaceId") == interface}
        for table in ec2("describe-route-tables --query RouteTables")
    ]
    assert [routes for routes in routed if routes] == [{"192.168.1.0/24", "10.213.0.0/16"}] * 2
