"""The front door: it records each call, injects faults, asks IAM, and answers or asks moto."""

import contextlib
import io
import json
import logging
import socket
import tempfile
import threading
import uuid
from pathlib import Path

from moto.moto_server.werkzeug_app import (
    DomainDispatcherApplication,
    MotoRequestHandler,
    create_backend_app,
)
from werkzeug import Request, Response
from werkzeug.serving import make_server

from fake_aws import cloudformation, ecs, events, logs, pricing, quotas
from fake_aws.batch import api as batch_api
from fake_aws.control import control
from fake_aws.iam.handle import IAM_PATH
from fake_aws.iam.needs import Asked
from fake_aws.protocol import (
    AwsError,
    error_response,
    fault_error,
    identify,
    json_response,
    modelled_response,
)
from fake_aws.settings import ACCOUNT, CONTROL_PATH, FUNCTION_KEY, NODE_KEY, TEST_KEY
from fake_aws.tenant import Tenant

_HANDLERS = {
    **batch_api.HANDLERS,
    **ecs.HANDLERS,
    **logs.HANDLERS,
    **pricing.HANDLERS,
    **quotas.HANDLERS,
}


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        cloudformation.complete_moto()
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._tenants = {}
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        folder = tempfile.TemporaryDirectory(prefix="fake-aws-", ignore_cleanup_errors=True)
        self._folder = Path(self._stack.enter_context(folder))
        self._stack.callback(self._close_tenants)
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = listener.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self._stack.enter_context(self.serving(listener))
        return self

    def __exit__(self, *error):
        self._stack.close()

    @contextlib.contextmanager
    def serving(self, listener):
        """Answers on a listening socket, which may be in another network namespace."""
        with listener:
            options = {
                "threaded": True,
                "request_handler": MotoRequestHandler,
                "fd": listener.fileno(),
            }
            http = make_server("127.0.0.1", self.port, self._application, **options)
        thread = threading.Thread(target=http.serve_forever, args=[0.1], daemon=True)
        thread.start()
        try:
            yield
        finally:
            http.shutdown()
            thread.join()

    def tenant(self, key):
        key = key.removesuffix(NODE_KEY).removesuffix(TEST_KEY).removesuffix(FUNCTION_KEY)
        with self._lock:
            if key not in self._tenants:
                self._tenants[key] = Tenant(key, self._folder / uuid.uuid4().hex[:8], self)
            return self._tenants[key]

    def forget(self, tenant):
        tenant.close()
        with self._lock:
            self._tenants.pop(tenant.key, None)

    def _close_tenants(self):
        for tenant in list(self._tenants.values()):
            self.forget(tenant)

    def _application(self, environ, start_response):
        request = Request(environ)
        body = request.get_data()
        environ["wsgi.input"] = io.BytesIO(body)
        return self._respond(request, body)(environ, start_response)

    def _respond(self, request, body):
        if request.path.startswith(CONTROL_PATH):
            key, _, command = request.path.removeprefix(CONTROL_PATH).partition("/")
            return json_response(control(self.tenant(key), command, json.loads(body)))
        if request.path.startswith(IAM_PATH):
            key, _, command = request.path.removeprefix(IAM_PATH).partition("/")
            return json_response(getattr(self.tenant(key).rights, command)(**json.loads(body)))
        call = identify(request, body)
        if call is None:
            return self._moto
        tenant, from_node = self.tenant(call.key), call.key.endswith(NODE_KEY)
        if call.key.endswith(TEST_KEY):
            return self._answer(tenant, call, request, body)

        fault = tenant.admit(call.action, from_node, request.full_path.rstrip("?"), body)
        if fault in (None, "drop_after"):
            asked = Asked(call, request, body, tenant.jobs)
            if refusal := tenant.rights.refusal(asked, from_node):
                return refusal
        if fault in ("drop_before", "drop_after"):
            if fault == "drop_after":
                self._answer(tenant, call, request, body)
            request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            return Response()
        if fault:
            return error_response(call.service, fault_error(fault, call))
        if (reply := tenant.replies.get((call.action, from_node))) is not None:
            return modelled_response(call, reply)
        return self._answer(tenant, call, request, body)

    def _answer(self, tenant, call, request, body):
        if call.action == "sts:GetCallerIdentity":  # the common bucket notes each user's latest job
            arn = f"arn:aws:iam::{ACCOUNT}:user/tester-{tenant.folder.name}"
            return modelled_response(call, {"Account": ACCOUNT, "UserId": tenant.key, "Arn": arn})
        if call.action == "sns:Publish":
            return modelled_response(call, events.publish(tenant, body))
        try:
            if handler := _HANDLERS.get(call.action):
                return json_response(handler(tenant, call.region, json.loads(body or "{}")))
            if call.service == "batch":  # moto's own Batch knows nothing of ours
                raise AwsError("NotImplemented", f"The stand-in lacks {call.action}")
        except AwsError as error:
            return error_response(call.service, error)
        answer = {}

        def start_response(status, headers):
            answer.update(status=status, headers=headers)

        content = b"".join(self._moto(request.environ, start_response))

        def replay(environ, start_response):
            start_response(answer["status"], answer["headers"])
            return [content]

        return replay
