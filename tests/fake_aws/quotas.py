"""The quotas that `doctor` reads, most of which moto's Service Quotas lacks."""

from fake_aws.protocol import AwsError
from fake_aws.settings import ACCOUNT

_AMPLE = 1024
_NAMES = {
    ("ec2", "L-1216C47A"): "Running On-Demand Standard (A, C, D, H, I, M, R, T, Z) instances",
    ("ec2", "L-DB2E81BA"): "Running On-Demand G and VT instances",
    ("ec2", "L-417A185B"): "Running On-Demand P instances",
    ("ec2", "L-0263D0A3"): "EC2-VPC Elastic IPs",
    ("vpc", "L-F678F1CE"): "VPCs per Region",
    ("codebuild", "L-4DDC4A99"): "Concurrently running builds for Linux/Large environment",
}


def get_service_quota(tenant, region, request):
    return _quota(region, request, tenant.quotas.get(request["QuotaCode"], _AMPLE))


def get_default_quota(tenant, region, request):
    return _quota(region, request, _AMPLE)


def _quota(region, request, value):
    service, code = request["ServiceCode"], request["QuotaCode"]
    if (service, code) not in _NAMES or value is None:
        raise AwsError("NoSuchResourceException", "The specified quota does not exist.")
    quota = {
        "ServiceCode": service,
        "QuotaArn": f"arn:aws:servicequotas:{region}:{ACCOUNT}:{service}/{code}",
        "QuotaCode": code,
        "QuotaName": _NAMES[service, code],
        "Value": float(value),
        "Unit": "None",
        "Adjustable": True,
        "GlobalQuota": False,
    }
    return {"Quota": quota}


HANDLERS = {
    "servicequotas:GetServiceQuota": get_service_quota,
    "servicequotas:GetAWSDefaultServiceQuota": get_default_quota,
}
