"""What moto's CloudFormation lacks for the CDK CLI. These are private hooks, so moto is pinned.

Where moto would pass over a resource in silence, on create, update or delete, this fails instead.
"""

import functools
import traceback
from urllib.parse import urlparse

from moto.cloudformation import models, parsing, responses
from moto.cloudformation.exceptions import ValidationError
from moto.core.exceptions import ServiceException
from moto.ec2.models import ec2_backends
from moto.ec2.models.vpcs import VPC
from moto.s3.models import s3_backends

from fake_aws.resource_types import DELETERS, TYPES

_EGRESS = "AWS::EC2::SecurityGroupEgress"


class ChangeSetNotFoundError(ServiceException):
    code = "ChangeSetNotFound"


def _replacing(owner, name):
    """The decorated function takes the place of `owner.name`, and gets the original first."""

    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


@functools.cache
def complete_moto():
    _complete_resources()
    _complete_deletion()
    _complete_change_sets()


def _complete_resources():
    @_replacing(parsing, "resource_class_from_type")
    def _(original, kind):
        found = TYPES.get(kind) or parsing.get_model_map().get(kind)
        if not found:
            raise ValidationError(message=f"The stand-in cannot create {kind}")
        return found

    @_replacing(parsing, "generate_resource_name")
    def _(original, kind, stack, logical_id):
        name = original(kind, stack, logical_id)
        return name.lower() if kind == "AWS::ECR::Repository" else name

    @_replacing(parsing, "parse_and_create_resource")
    def _(original, logical_id, resource_json, resources, *args, **kwargs):
        # Egress rules that do not wait for each other come in the worst order: the widest first.
        if resource_json["Type"] == _EGRESS and "CidrIp" not in resource_json["Properties"]:
            for name, other in resources._resource_json_map.items():
                is_wide = other["Type"] == _EGRESS and "CidrIp" in other["Properties"]
                if is_wide and logical_id not in other.get("DependsOn", []):
                    resources[name]
        return original(logical_id, resource_json, resources, *args, **kwargs)

    @_replacing(parsing, "parse_and_update_resource")
    def _(original, logical_id, resource_json, *args, **kwargs):
        updated = original(logical_id, resource_json, *args, **kwargs)
        if updated is None:
            raise ValidationError(message=f"The stand-in cannot update {resource_json['Type']}")
        return updated

    @_replacing(VPC, "create_from_cloudformation_json")
    def _(original, name, resource_json, account, region, **kwargs):
        vpc = original(name, resource_json, account, region, **kwargs)
        # On AWS, a new VPC's default group admits all traffic from itself.
        ec2 = ec2_backends[account][region]
        group = ec2.get_security_group_from_name("default", vpc_id=vpc.id).id
        itself = [{"GroupId": group}]
        ec2.authorize_security_group_ingress(group, "-1", None, None, [], source_groups=itself)
        return vpc


def _complete_deletion():
    @_replacing(parsing.ResourceMap, "_delete_resource")
    def _(original, resources, resource, resource_json):
        kind = resource_json["Type"]
        if resource_json.get("DeletionPolicy") == "Retain":  # moto forgets this in updates
            pass
        elif kind in DELETERS:
            DELETERS[kind](resource, resources._account_id, resources._region_name)
        elif hasattr(resource, "delete") or not hasattr(
            type(resource).delete_from_cloudformation_json, "__isabstractmethod__"
        ):
            original(resources, resource, resource_json)
        else:
            raise ValidationError(message=f"The stand-in cannot delete {kind}")
        del resources._parsed_resources[resource.logical_resource_id]

    @_replacing(parsing.ResourceMap, "delete")
    def _(original, resources):
        # Newest first, so that each goes before what it refers to. moto's order is random.
        for name, resource in reversed(list(resources._parsed_resources.items())):
            if name in resources._resource_json_map:
                resources._delete_resource(resource, resources._resource_json_map[name])


def _complete_change_sets():
    @_replacing(responses, "get_stack_from_s3_url")
    def _(original, url, account_id, partition):
        # moto takes the first part of an IP address for a bucket's name.
        bucket, _, key = urlparse(url).path.lstrip("/").partition("/")
        return s3_backends[account_id][partition].get_object(bucket, key).value.decode()

    @_replacing(models.ChangeSet, "apply")
    def _(original, change_set):
        stack = change_set.stack
        # A parameter that keeps its value comes back resolved, and moto would resolve it again.
        slots = change_set.template_dict.get("Parameters", {})
        change_set.parameters = {
            name: value
            for name, value in change_set.parameters.items()
            if not slots[name]["Type"].startswith("AWS::SSM::")
        }
        try:
            original(change_set)
        except Exception as error:  # the CLI would retry a 500, over a half-made stack
            traceback.print_exc()
            raise ValidationError(message=f"{stack.name}: {error!r}") from None
        stack.template_dict = change_set.template_dict
        stack.output_map = stack._create_output_map()

    @_replacing(models.CloudFormationBackend, "delete_change_set")
    def _(original, backend, change_set_name):
        for key, each in list(backend.change_sets.items()):
            if change_set_name in (key, each.change_set_name):
                original(backend, key)

    @_replacing(models.CloudFormationBackend, "describe_change_set")
    def _(original, backend, change_set_name):
        try:
            return original(backend, change_set_name)
        except ValidationError:
            raise ChangeSetNotFoundError(f"ChangeSet [{change_set_name}] does not exist") from None
