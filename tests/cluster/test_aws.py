"""cluster-stack.yaml and cluster.yaml, through Ray's own launcher code, on moto's mock of AWS."""

import os
import re
import shlex
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path

import boto3
import pytest
import yaml
from moto import mock_aws
from ray.autoscaler._private.aws import config as ray_aws
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.aws.utils import client_cache, resource_cache
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parents[2]
CLUSTER = (ROOT / "cluster.yaml").read_text()
STACK = (ROOT / "cluster-stack.yaml").read_text()
PROVIDER = yaml.safe_load(CLUSTER)["provider"]
STORAGE_ACTIONS = {
    *("cloudformation:DescribeStacks", "s3:ListBucket", "s3:GetBucketLocation"),
    *("s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"),
}


@pytest.fixture(autouse=True)
def account(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", PROVIDER["region"])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray_aws.time, "sleep", lambda seconds: None)
    with mock_aws():
        yield
    resource_cache.cache_clear()
    client_cache.cache_clear()


@pytest.fixture
def stack():
    """Deploys the stack as docs/aws.md does, and gives the id of each resource."""
    zone = {"Name": "availability-zone", "Values": [PROVIDER["availability_zone"]]}
    subnet = boto3.client("ec2").describe_subnets(Filters=[zone])["Subnets"][0]
    deployed = boto3.resource("cloudformation").create_stack(
        StackName="pico-ray",
        TemplateBody=STACK,
        Parameters=[{"ParameterKey": key, "ParameterValue": subnet[f"{key}Id"]} for key in ("Vpc", "Subnet")],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    return {item.logical_resource_id: item.physical_resource_id for item in deployed.resource_summaries.all()}


def bootstrap():
    config = prepare_config(yaml.safe_load(CLUSTER))
    validate_config(config)
    return ray_aws.bootstrap_aws(config)


def node_configs(config):
    return {name: node_type["node_config"] for name, node_type in config["available_node_types"].items()}


def inbound_rules(node):
    (group,) = boto3.client("ec2").describe_security_groups(GroupIds=node["SecurityGroupIds"])["SecurityGroups"]
    rules = []
    for rule in group["IpPermissions"]:
        ports = "all" if rule["IpProtocol"] == "-1" else f"{rule['IpProtocol']} {rule['FromPort']}-{rule['ToPort']}"
        rules += [(ports, source["CidrIp"]) for source in rule["IpRanges"]]
        rules += [(ports, source["GroupId"]) for source in rule["UserIdGroupPairs"]]
    return sorted(rules)


def role_of(node):
    (role,) = boto3.resource("iam").InstanceProfile(node["IamInstanceProfile"]["Name"]).roles
    return role


def rights_of(node):
    """For each action that the node's role may take, the statements that allow it."""
    role = role_of(node)
    assert not list(role.policies.all())
    rights = {}
    for policy in role.attached_policies.all():
        for statement in policy.default_version.document["Statement"]:
            assert statement["Effect"] == "Allow"
            for action in statement["Action"]:
                rights.setdefault(action, []).append(statement)
    return rights


def test_ray_accepts_the_cluster_file_on_an_empty_account():
    for node in node_configs(bootstrap()).values():
        assert inbound_rules(node) == [("all", *node["SecurityGroupIds"]), ("tcp 22-22", "0.0.0.0/0")]


def test_every_node_joins_the_stacks_group_beside_the_file_system(stack):
    efs = boto3.client("efs")
    (target,) = efs.describe_mount_targets(FileSystemId=stack["FileSystem"])["MountTargets"]
    groups = efs.describe_mount_target_security_groups(MountTargetId=target["MountTargetId"])["SecurityGroups"]
    for node in node_configs(bootstrap()).values():
        assert node["SubnetIds"] == [target["SubnetId"]]
        assert node["SecurityGroupIds"] == groups == [stack["SecurityGroup"]]
        assert inbound_rules(node) == [("all", stack["SecurityGroup"]), ("tcp 22-22", "0.0.0.0/0")]


@pytest.mark.parametrize("worker", ["cpu_worker", "gpu_worker"])
def test_workers_may_use_the_stacks_storage_and_nothing_else(stack, worker):
    rights = rights_of(node_configs(bootstrap())[worker])
    resources = {resource for allowed in rights.values() for one in allowed for resource in one["Resource"]}
    bucket = f"arn:aws:s3:::{stack['Bucket']}"
    assert set(rights) == STORAGE_ACTIONS
    assert resources == {bucket, f"{bucket}/*", boto3.resource("cloudformation").Stack("pico-ray").stack_id}


def test_the_head_may_also_launch_and_end_this_clusters_workers(stack):
    config = bootstrap()
    nodes = node_configs(config)
    rights = rights_of(nodes["head"])
    assert set(rights) - STORAGE_ACTIONS == {
        *("ec2:DescribeInstances", "ec2:RunInstances", "ec2:CreateTags", "ec2:TerminateInstances"),
        *("ssm:GetParameters", "iam:PassRole"),
    }
    assert set(rights) > STORAGE_ACTIONS

    (launch, _), (end,) = rights["ec2:RunInstances"], rights["ec2:TerminateInstances"]
    assert launch["Condition"] == {"StringEquals": {"aws:RequestTag/ray-cluster-name": config["cluster_name"]}}
    assert end["Condition"] == {"StringEquals": {"aws:ResourceTag/ray-cluster-name": config["cluster_name"]}}

    (pass_role,), (read_image,) = rights["iam:PassRole"], rights["ssm:GetParameters"]
    for worker in (nodes["cpu_worker"], nodes["gpu_worker"]):
        image = worker["ImageId"].replace("resolve:ssm:", f"arn:aws:ssm:{PROVIDER['region']}::parameter")
        assert fnmatchcase(image, *read_image["Resource"])
        assert pass_role["Resource"] == [role_of(worker).arn] != [role_of(nodes["head"]).arn]


def test_rays_provider_launches_each_node_type_with_calls_that_the_head_may_make(stack):
    config = bootstrap()
    provider, calls = AWSNodeProvider(config["provider"], config["cluster_name"]), set()
    for ec2 in (provider.ec2, provider.ec2_fail_fast):
        ec2.meta.client.meta.events.register("before-call", lambda model, **_: calls.add(f"ec2:{model.name}"))
    image = boto3.client("ec2").describe_images()["Images"][0]["ImageId"]  # moto lacks the Deep Learning images.

    for name, node in node_configs(config).items():
        (instance,) = provider.create_node(node | {"ImageId": image}, {"ray-user-node-type": name}, 1).values()
        assert instance.iam_instance_profile["Arn"].endswith(node["IamInstanceProfile"]["Name"])
        assert {"Key": "ray-cluster-name", "Value": "pico-ray"} in instance.tags
        assert provider.non_terminated_nodes({}) == [instance.id]
        provider.set_node_tags(instance.id, {"ray-node-status": "up-to-date"})
        provider.terminate_nodes([instance.id])
    assert calls == {action for action in rights_of(node_configs(config)["head"]) if action.startswith("ec2:")}


def test_node_types_state_their_real_resources_and_workers_start_on_demand():
    for node_type in prepare_config(yaml.safe_load(CLUSTER))["available_node_types"].values():
        found = boto3.client("ec2").describe_instance_types(InstanceTypes=[node_type["node_config"]["InstanceType"]])
        (machine,) = found["InstanceTypes"]
        gpus = sum(gpu["Count"] for gpu in machine.get("GpuInfo", {}).get("Gpus", []))
        assert node_type["resources"] == {"CPU": machine["VCpuInfo"]["DefaultVCpus"], "GPU": gpus}
        assert node_type["min_workers"] == 0


def test_the_storage_is_private_and_outlives_the_stack(stack):
    (file_system,) = boto3.client("efs").describe_file_systems()["FileSystems"]
    assert file_system["Encrypted"]
    # moto does not apply these settings, so they are read from the template.
    resources = yaml.load(STACK, yaml.BaseLoader)["Resources"]
    assert list(resources["Bucket"]["Properties"]["PublicAccessBlockConfiguration"].values()) == ["true"] * 4
    assert resources["Bucket"]["DeletionPolicy"] == resources["FileSystem"]["DeletionPolicy"] == "Retain"


def test_a_node_finds_the_file_system(stack, capsys):
    (lookup,) = [command for command in yaml.safe_load(CLUSTER)["setup_commands"] if "describe_stacks" in command]
    exec(shlex.split(lookup)[2], {})
    assert capsys.readouterr().out == f"{stack['FileSystem']}.efs.{PROVIDER['region']}.amazonaws.com\n"


def test_setup_is_valid_shell_and_installs_the_tested_versions():
    config = prepare_config(yaml.safe_load(CLUSTER))
    for command in config["head_setup_commands"] + config["worker_setup_commands"]:
        subprocess.run(["bash", "-n", "-c", command], check=True)
        assert "pip install" not in command or ("-c constraints.txt" in command and "==" not in command)


def test_jobs_are_given_the_clusters_region():
    regions = dict(re.findall(r"(AWS_\w*REGION)=([\w-]+)", CLUSTER))
    assert regions == {"AWS_REGION": PROVIDER["region"], "AWS_DEFAULT_REGION": PROVIDER["region"]}
