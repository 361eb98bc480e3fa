"""The resource types of our stacks that moto's CloudFormation lacks, mangles or cannot delete."""

import contextlib
import json

from moto.cloudformation.exceptions import ValidationError
from moto.ec2.exceptions import InvalidPermissionNotFoundError
from moto.ec2.models import ec2_backends
from moto.ecr.models import ecr_backends
from moto.ecs.models import ecs_backends
from moto.iam.models import iam_backends
from moto.s3.models import s3_backends
from moto.ssm import models as ssm

from fake_aws.batch import rules
from fake_aws.batch.resources import RESOURCES, new_definition
from fake_aws.events import DEPLOYED
from fake_aws.protocol import service_model
from fake_aws.settings import ACCOUNT


class Resource:
    """What moto's parser asks of a resource. A subclass creates it in `create`."""

    def __init__(self, name, properties, account, region):
        self.physical_resource_id = name
        self.attributes = {}
        self.account, self.region = account, region
        self.create(name, properties)

    def create(self, name, properties):
        """By default, a name is all there is."""

    def delete(self, account, region):
        pass

    @classmethod
    def create_from_cloudformation_json(cls, name, resource_json, account, region, **_):
        return cls(name, resource_json["Properties"], account, region)

    @classmethod
    def update_from_cloudformation_json(cls, original_resource, cloudformation_json, **call):
        account, region = call["account_id"], call["region_name"]
        original_resource.delete(account, region)
        return cls(call["new_resource_name"], cloudformation_json["Properties"], account, region)

    @classmethod
    def has_cfn_attr(cls, name):
        return True

    def get_cfn_attribute(self, name):
        return self.attributes[name]

    def is_created(self):
        return True


class ComputeEnvironment(Resource):
    def create(self, name, properties):
        fields = {"ComputeEnvironmentName": name, **properties}
        fields.pop("ReplaceComputeEnvironment", None)  # for CloudFormation alone
        made = RESOURCES.add_environment(self.region, _batch("ComputeEnvironmentDetail", fields))
        cluster = made["ecsClusterArn"].rpartition("/")[2]
        ecs_backends[self.account][self.region].create_cluster(cluster)
        self.physical_resource_id = made["computeEnvironmentArn"]

    def delete(self, account, region):
        if self.physical_resource_id in json.dumps(RESOURCES.queues):
            raise ValidationError(message="Cannot delete, found existing JobQueue relationship")
        del RESOURCES.environments[self.physical_resource_id]


class JobQueue(Resource):
    def create(self, name, properties):
        request = _batch("CreateJobQueueRequest", {"JobQueueName": name, **properties})
        self.physical_resource_id = RESOURCES.add_queue(self.region, request)["jobQueueArn"]
        self.attributes = {"JobQueueArn": self.physical_resource_id}

    def delete(self, account, region):
        del RESOURCES.queues[self.physical_resource_id.rpartition("/")[2]]


class JobDefinition(Resource):
    def create(self, name, properties):
        request = _batch("RegisterJobDefinitionRequest", {"JobDefinitionName": name, **properties})
        rules.check_definition(request)
        self._definition = new_definition(self.region, request, RESOURCES.definitions)
        RESOURCES.definitions.append(self._definition)
        self.physical_resource_id = self._definition["jobDefinitionArn"]

    def delete(self, account, region):
        self._definition["status"] = "INACTIVE"


def _batch(shape_name, properties):
    return _in_api_spelling(service_model("batch").shape_for(shape_name), properties)


def _in_api_spelling(shape, value):
    """CloudFormation's properties differ from the API's only by case. Others are refused."""
    if shape.type_name == "list":
        return [_in_api_spelling(shape.member, each) for each in value]
    if shape.type_name != "structure":
        return value
    names = {name.lower(): name for name in shape.members}
    if unknown := [key for key in value if key.lower() not in names]:
        raise ValidationError(message=f"{shape.name} has no property {unknown[0]}")
    members = {names[key.lower()]: each for key, each in value.items()}
    return {name: _in_api_spelling(shape.members[name], each) for name, each in members.items()}


class SecurityGroupEgress(Resource):
    def create(self, name, properties):
        cidr, group = properties.get("CidrIp"), properties.get("DestinationSecurityGroupId")
        ec2, own = ec2_backends[self.account][self.region], properties["GroupId"]
        # CloudFormation cannot tell a template's rule for everything from a new group's own.
        with contextlib.suppress(InvalidPermissionNotFoundError):
            everywhere = [{"CidrIp": "0.0.0.0/0"}]
            ec2.revoke_security_group_egress(own, "-1", None, None, ip_ranges=everywhere)
        ec2.authorize_security_group_egress(
            own,
            properties["IpProtocol"],
            properties.get("FromPort"),
            properties.get("ToPort"),
            ip_ranges=[{"CidrIp": cidr}] if cidr else [],
            source_groups=[{"GroupId": group}] if group else [],
        )


class RouteTableAssociation(Resource):
    """moto's own does not show in DescribeRouteTables."""

    def create(self, name, properties):
        self.physical_resource_id = ec2_backends[self.account][self.region].associate_route_table(
            properties["RouteTableId"], subnet_id=properties["SubnetId"]
        )

    def delete(self, account, region):
        ec2_backends[account][region].disassociate_route_table(self.physical_resource_id)


class BucketPolicy(Resource):
    """The stand-in's plain HTTP stands for HTTPS, so a rule that demands TLS is left out."""

    def create(self, name, properties):
        policy = properties["PolicyDocument"]
        kept = [each for each in policy["Statement"] if "SecureTransport" not in json.dumps(each)]
        if kept:
            text = json.dumps({**policy, "Statement": kept})
            s3_backends[self.account]["aws"].put_bucket_policy(properties["Bucket"], text.encode())


class Parameter(Resource):
    """moto's own expects its tags as a list."""

    def create(self, name, properties):
        tags = [{"Key": key, "Value": value} for key, value in properties.get("Tags", {}).items()]
        listed = {"Properties": {"Name": name, **properties, "Tags": tags}}
        made = ssm.Parameter.create_from_cloudformation_json(
            name, listed, self.account, self.region
        )
        self.physical_resource_id = made.name

    def delete(self, account, region):
        ssm.ssm_backends[account][region].delete_parameter(self.physical_resource_id)


class BuildProject(Resource):
    def create(self, name, properties):
        self.attributes = {"Arn": f"arn:aws:codebuild:{self.region}:{self.account}:project/{name}"}


class ImageBuild(Resource):
    """Nothing is built. If the source was uploaded, an empty image gets the build's tag."""

    def create(self, name, properties):
        bucket, _, key = properties["sourceS3Url"].removeprefix("s3://").partition("/")
        if not s3_backends[self.account]["aws"].get_object(bucket, key):
            raise ValidationError(message=f"The build's source {key} was not uploaded")
        tag = properties["imageTag"]
        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "layers": [],
            "annotations": {"tag": tag},
        }
        repository = properties["repositoryUri"].partition("/")[2]
        ecr_backends[self.account][self.region].put_image(repository, json.dumps(manifest), tag)
        self.attributes = {"ImageTag": tag}


class Remembered(Resource):
    """A part of the notices, whose properties `events.py` acts on."""

    arn = ""

    def create(self, name, properties):
        self.physical_resource_id = self.arn.format(region=self.region, name=name) or name
        self.attributes = {"Arn": self.physical_resource_id}
        DEPLOYED.parts[self.physical_resource_id] = type(self).__name__, properties

    def delete(self, account, region):
        del DEPLOYED.parts[self.physical_resource_id]


class Function(Remembered):
    arn = f"arn:aws:lambda:{{region}}:{ACCOUNT}:function:{{name}}"


class Rule(Remembered):
    arn = f"arn:aws:events:{{region}}:{ACCOUNT}:rule/{{name}}"


class Topic(Remembered):
    arn = f"arn:aws:sns:{{region}}:{ACCOUNT}:{{name}}"


class Permission(Remembered):
    pass


class Subscription(Remembered):
    pass


TYPES = {
    "AWS::Batch::ComputeEnvironment": ComputeEnvironment,
    "AWS::Batch::JobDefinition": JobDefinition,
    "AWS::Batch::JobQueue": JobQueue,
    "AWS::CDK::Metadata": Resource,
    "AWS::CodeBuild::Project": BuildProject,
    "AWS::EC2::PlacementGroup": Resource,
    "AWS::EC2::SecurityGroupEgress": SecurityGroupEgress,
    "AWS::EC2::SubnetRouteTableAssociation": RouteTableAssociation,
    "AWS::Events::Rule": Rule,
    "AWS::Lambda::Function": Function,
    "AWS::Lambda::Permission": Permission,
    "AWS::S3::BucketPolicy": BucketPolicy,
    "AWS::SNS::Subscription": Subscription,
    "AWS::SNS::Topic": Topic,
    "AWS::SNS::TopicPolicy": Resource,
    "AWS::SSM::Parameter": Parameter,
    "Custom::CDKContainerImageBuild": ImageBuild,
}


def _ec2(delete):
    return lambda resource, account, region: delete(ec2_backends[account][region], resource)


def _goes_with_its_parent(resource, account, region):
    pass


def _delete_repository(repository, account, region):
    ecr_backends[account][region].delete_repository(repository.name, force=True)


def _delete_policy(policy, account, region):
    iam_backends[account]["aws"].delete_policy(policy.arn)


DELETERS = {
    "AWS::EC2::EIP": _ec2(lambda ec2, it: ec2.release_address(allocation_id=it.allocation_id)),
    "AWS::EC2::InternetGateway": _ec2(lambda ec2, it: ec2.delete_internet_gateway(it.id)),
    "AWS::EC2::NatGateway": _ec2(lambda ec2, it: ec2.delete_nat_gateway(it.id)),
    "AWS::EC2::Route": _goes_with_its_parent,
    "AWS::EC2::RouteTable": _ec2(lambda ec2, it: ec2.delete_route_table(it.id)),
    "AWS::EC2::SecurityGroupIngress": _goes_with_its_parent,
    "AWS::EC2::VPCEndpoint": _ec2(lambda ec2, it: ec2.delete_vpc_endpoints([it.id])),
    "AWS::EC2::VPCGatewayAttachment": _ec2(
        lambda ec2, it: ec2.detach_internet_gateway(it.gateway_id, it.vpc_id)
    ),
    "AWS::ECR::Repository": _delete_repository,
    "AWS::IAM::ManagedPolicy": _delete_policy,
}
