"""A test's hold on its callers' rights: the `iam` fixture. README.md describes each method."""

import json
import urllib.error
import urllib.request

from support.gang import PATIENCE_S

IAM_PATH = "/stand-in-iam/"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Iam:
    def __init__(self, env):
        self._url = f"{env['AWS_ENDPOINT_URL']}{IAM_PATH}{env['AWS_ACCESS_KEY_ID']}"

    def act_as(self, role):
        assert role in ("administrator", "job", "submitter")
        self._control("act_as", role=role)

    def allow(self, actions, resources="*", nodes=False):
        self._add("Allow", actions, resources, nodes)

    def deny(self, actions, resources="*", nodes=False):
        self._add("Deny", actions, resources, nodes)

    def denials(self):
        return self._control("denials")

    def _add(self, effect, actions, resources, nodes):
        statement = {"Effect": effect, "Action": actions, "Resource": resources}
        self._control("add", statement=statement, nodes=nodes)

    def _control(self, command, **arguments):
        url, body = f"{self._url}/{command}", json.dumps(arguments).encode()
        try:
            with _DIRECT.open(url, body, timeout=PATIENCE_S) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            advice = "If it was started from older code, start it again."
            raise AssertionError(f"The stand-in refused {command} ({error}). {advice}") from None
