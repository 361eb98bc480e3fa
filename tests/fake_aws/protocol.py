"""AWS on the wire: which action a request is, and what answers and errors look like."""

import functools
import json
from dataclasses import dataclass
from urllib.parse import parse_qs
from xml.sax.saxutils import escape

from moto.core.serialize import get_serializer_class
from moto.core.utils import get_service_model
from werkzeug import Response

_MODEL_NAMES = {"servicequotas": "service-quotas", "elasticfilesystem": "efs"}
_XML_ERRORS = {
    "s3": "<Error>{}</Error>",
    "ec2": "<Response><Errors><Error>{}</Error></Errors></Response>",
    "sts": "<ErrorResponse><Error>{}</Error></ErrorResponse>",
    "sns": "<ErrorResponse><Error>{}</Error></ErrorResponse>",
    "iam": "<ErrorResponse><Error>{}</Error></ErrorResponse>",
    "cloudformation": "<ErrorResponse><Error>{}</Error></ErrorResponse>",
}
_S3_ACTIONS = [  # method, whether the path has a key, a word of the query, action
    ("POST", True, "uploads", "CreateMultipartUpload"),
    ("POST", True, "uploadId", "CompleteMultipartUpload"),
    ("PUT", True, "uploadId", "UploadPart"),
    ("DELETE", True, "uploadId", "AbortMultipartUpload"),
    ("GET", True, "uploadId", "ListParts"),
    ("GET", False, "uploads", "ListMultipartUploads"),
    ("POST", False, "delete", "DeleteObjects"),
    ("GET", False, "list-type", "ListObjectsV2"),
]


class AwsError(Exception):
    def __init__(self, code, message, status=400):
        super().__init__(message)
        self.code = code
        self.status = status


@dataclass(frozen=True)
class Call:
    key: str
    region: str
    service: str
    operation: str

    @property
    def action(self):
        return f"{self.service}:{self.operation}"


@functools.cache
def service_model(service):
    return get_service_model(_MODEL_NAMES.get(service, service))


def identify(request, body):
    """None for a request that is not signed."""
    scope = request.headers.get("Authorization", "").partition("Credential=")[2].split("/")
    if len(scope) < 5:
        return None
    key, _, region, service = scope[:4]
    return Call(key, region, service, _operation(service, request, body))


def _operation(service, request, body):
    if target := request.headers.get("X-Amz-Target"):
        return target.rpartition(".")[2]
    if service == "s3":
        return _s3_operation(request)
    if request.mimetype == "application/x-www-form-urlencoded":
        return parse_qs(body.decode()).get("Action", [""])[0]
    return _routes(service).get((request.method, request.path), request.path)


def _s3_operation(request):
    has_key = "/" in request.path.strip("/")
    if "x-amz-copy-source" in request.headers:
        return "UploadPartCopy" if "uploadId" in request.args else "CopyObject"
    for method, keyed, word, action in _S3_ACTIONS:
        if (method, keyed) == (request.method, has_key) and word in request.args:
            return action
    parts = [word.title() for word, value in request.args.items() if not value]  # as in ?tagging
    return "".join([request.method.title(), "Object" if has_key else "Bucket", *parts])


@functools.cache
def _routes(service):
    model = service_model(service)
    routes = {name: model.operation_model(name).http for name in model.operation_names}
    return {(http["method"], http["requestUri"]): name for name, http in routes.items()}


def json_response(data, status=200, headers=None):
    return Response(json.dumps(data), status, headers, mimetype="application/json")


def modelled_response(call, data):
    """`data` is in the shape that boto3 returns."""
    model = service_model(call.service)
    serializer = get_serializer_class(model.service_name, model.resolved_protocol)
    wire = serializer(model.operation_model(call.operation)).serialize(data)
    return Response(wire["body"], wire["status_code"], dict(wire["headers"]))


def error_response(service, error):
    if wrapper := _XML_ERRORS.get(service):
        inner = f"<Code>{error.code}</Code><Message>{escape(str(error))}</Message>"
        return Response(wrapper.format(inner), error.status, mimetype="text/xml")
    body = {"__type": error.code, "message": str(error)}
    return json_response(body, error.status, {"X-Amzn-ErrorType": error.code})


def denial(call, action, resource):
    error = fault_error("deny", call)
    return AwsError(error.code, _not_authorized(action, f" on resource: {resource}"), error.status)


def _not_authorized(action, where=""):
    return (
        f"User: arn:aws:iam::123456789012:user/moto is not authorized to perform: {action}{where} "
        f"because no identity-based policy allows the {action} action"
    )


def fault_error(how, call):
    """Each service has its own spelling of the same trouble."""
    messages = {
        "throttle": "Rate exceeded",
        "deny": _not_authorized(call.action),
        "expire": "The security token included in the request is expired",
        "error": "An internal error occurred",
    }
    forms = {
        "throttle": {
            "batch": ("TooManyRequestsException", 429),
            "servicequotas": ("TooManyRequestsException", 400),
            "s3": ("SlowDown", 503),
            "ec2": ("RequestLimitExceeded", 503),
            "xml": ("Throttling", 400),
            "json": ("ThrottlingException", 400),
        },
        "deny": {
            "batch": ("AccessDeniedException", 403),
            "ec2": ("UnauthorizedOperation", 403),
            "xml": ("AccessDenied", 403),
            "json": ("AccessDeniedException", 400),
        },
        "expire": {
            "batch": ("ExpiredTokenException", 403),
            "s3": ("ExpiredToken", 400),
            "ec2": ("RequestExpired", 400),
            "xml": ("ExpiredToken", 403),
            "json": ("ExpiredTokenException", 400),
        },
        "error": {
            "batch": ("ServerException", 500),
            "xml": ("InternalError", 500),
            "json": ("InternalFailure", 500),
        },
    }[how]
    code, status = (
        forms.get(call.service) or forms["xml" if call.service in _XML_ERRORS else "json"]
    )
    return AwsError(code, messages[how], status)


def paged(items, token, size):
    """One page, and the fields that lead to the next."""
    start = int(token or 0)
    more = {"nextToken": str(start + size)} if start + size < len(items) else {}
    return items[start : start + size], more


def present(**fields):
    """AWS leaves out what has no value."""
    return {name: value for name, value in fields.items() if value is not None}
