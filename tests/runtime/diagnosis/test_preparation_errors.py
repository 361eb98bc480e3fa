"""What a verdict makes of the output of pip and of --setup."""

import json
import shlex

import pytest

from batchgang_runtime.diagnosis.pip_errors import is_a_network_fault
from batchgang_runtime.diagnosis.secret_values import without_secrets
from batchgang_runtime.model.phrases import shorten

NOT_FOUND = "ERROR: No matching distribution found for tiny\n"
RETRY = "WARNING: Retrying (Retry(total=4)) after connection broken by 'Read timed out.'\n"
PAGE = "Could not fetch URL http://127.0.0.1/simple/tiny/: {} - skipping\n"
UNREACHABLE = PAGE.format("connection error: Max retries exceeded with url: /simple/tiny/")


@pytest.mark.parametrize(
    ("output", "log", "may_pass"),
    [
        (RETRY + NOT_FOUND, UNREACHABLE, True),
        (NOT_FOUND, PAGE.format("502 Server Error: Bad Gateway"), True),
        (NOT_FOUND, PAGE.format("429 Client Error: Too Many Requests"), True),
        ("ERROR: HTTP error 504 while getting http://127.0.0.1/tiny.whl", "", True),
        ("fatal: unable to access 'x': Could not resolve host: x", "", True),
        (RETRY + NOT_FOUND, PAGE.format("404 Client Error: Not Found"), False),
        (NOT_FOUND, PAGE.format("401 Client Error: Unauthorized"), False),
        (RETRY + "ERROR: ResolutionImpossible", UNREACHABLE, False),
        ("[SSL: CERTIFICATE_VERIFY_FAILED]\n" + NOT_FOUND, UNREACHABLE, False),
        ("ERROR: Invalid requirement: 'tiny=1'", "", False),
    ],
)
def test_only_a_network_fault_of_pips_may_pass(output, log, may_pass):
    assert is_a_network_fault(output, log) is may_pass


def test_secrets_are_hidden_in_each_spelling():
    inherited = {"HF_TOKEN": "hf_abc", "USER": "alice", "TOKENIZERS_PARALLELISM": "false"}
    environ = {**inherited, "DB": "p@ss/word", "PEM": "first line\nsecond line"}
    text = without_secrets("alice hf_abc p%40ss%2Fword false > second line", environ, inherited)
    assert text == "alice ${HF_TOKEN} ${DB} false > ${PEM}"


@pytest.mark.parametrize("quoted", [repr, json.dumps, shlex.quote, lambda s: repr(s.encode())])
@pytest.mark.parametrize("before", ["", '"'])
def test_a_secret_is_hidden_between_quotes(quoted, before):
    secret = "pa\\ss'w\u00f6rd"
    assert without_secrets(quoted(before + secret), {"k": secret}, {})[:-1].endswith("${k}")


@pytest.mark.parametrize("before", range(0, 100, 7))
def test_a_secret_is_hidden_where_a_long_text_was_cut_in_it(before):
    secret = "ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 2
    cut = shorten(f"{'x' * before}{secret}{'y' * (100 - before)}", 100)
    text = without_secrets(cut, {"k": secret}, {})
    assert all(sum(map(str.isupper, end)) < 8 for end in text.split(" ... "))
    assert [text.count(each) for each in "xy"] == [cut.count(each) for each in "xy"]
