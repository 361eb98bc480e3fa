"""`submit -f job.toml`: what a file may say, what wins over it, and how mistakes are explained."""

import pytest
import typer.main

from batchgang.main import app
from batchgang.submit.job_toml import read_job_toml
from batchgang.submit.settings import from_flags, merged
from batchgang_runtime.model.errors import ConfigError

WHOLE = """\
command = '''
python train.py --name "two words" \\
    --lr 3e-4
    --fast
'''
nodes = 2
timeout = "1h 30m"
max_cost = "$12.50"
after = "prepare"
per_node = true
grace = 45
output = ["out", "logs"]
data = { corpus = "s3://bucket/corpus", model = "job:train/out" }
tag = ["team=vision"]

[env]
LR = 3e-4
VERSION = 3.10
FAST = true
"""
READ = {
    "command": ["python", "train.py", "--name", "two words", "--lr", "3e-4", "--fast"],
    "nodes": 2,
    "timeout": 5400,
    "max_cost": 12.5,
    "after": ["prepare"],
    "per_node": "1",
    "grace": "45",
    "output": ["out", "logs"],
    "data": ["corpus=s3://bucket/corpus", "model=job:train/out"],
    "tag": {"team": "vision"},
    "env": {"LR": "3e-4", "VERSION": "3.10", "FAST": "true"},
}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        return read_job_toml(tmp_path / "job.toml", {"FROM_SHELL": "yes"})

    return read


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_values_arrive_as_they_were_typed_however_the_file_was_saved(read, newline, encoding):
    assert read(WHOLE.replace("\n", newline), encoding) == READ


def test_a_bare_name_copies_the_shells_variable(read):
    assert read('env = ["FROM_SHELL", "A=b=c"]')["env"] == {"FROM_SHELL": "yes", "A": "b=c"}


def test_every_flag_of_submit_is_a_key(read):
    flags = (each.opts[0] for each in typer.main.get_command(app).commands["submit"].params)
    keys = {each.lstrip("-").replace("-", "_") for each in flags} - {"file"}
    with pytest.raises(ConfigError) as refusal:
        read("zzz = 1")
    assert set(refusal.value.advice.partition("here are ")[2].rstrip(".").split(", ")) == keys


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("node = 2", 'node: unknown key\nDid you mean "nodes"?'),
        ("max-cost = 5", 'Did you mean "max_cost"?'),
        ('nodes = "2"', 'nodes: is "2", but must be a whole number, without quotes'),
        ("retries = 12", "retries: must be at most 9"),
        ('timeout = "soon"', "timeout: 'soon' is not a number of seconds from 60"),
        ('max_cost = "1,500"', "max_cost: '1,500' is not a number of US dollars"),
        ("max_cost = 0", "max_cost: '0' is not a number of US dollars above 0"),
        ("max_cost = nan", "max_cost: 'nan' is not"),
        ('check = "maybe"', "check: 'maybe' is not strict, warn or off"),
        ('per_node = "yes"', "per_node: must be true or false"),
        ("grace = [1, 2]", "grace: must be one value"),
        ('data = "corpus"', "data: 'corpus' is not like data=s3://bucket/prefix"),
        ('tag = ["vision"]', "each tag must be like NAME=VALUE"),
        ("[env]\nA = 1\nnodes = 2", "env.nodes: nodes is an option, but it is under [env]"),
        ("[job]\nnodes = 2", "job: unknown key"),
        ('command = "a && b"', "it holds &, which only a shell can read: put it in a script, or"),
        ('command = """\npython a.py\npython b.py"""', "it holds a second line"),
        ('command = "python \'a.py"', "a quote in it is not closed"),
        ('command = "python a.py \u2013lr 1"', "a long dash"),
        ('command = "python a.py $LR"', "it holds $"),
        ("[env]\nmax-cost = 5", "max-cost is an option"),
        ("[env]\nHF.TOKEN = 1", "env: HF must be one value"),
        ("fleet = gpu", "Text needs quotes"),
        ("fleet = \u201cgpu\u201d", "Use straight quotes"),
        ("[fleets.cpu]\nmax_nodes = 2", "this is a cluster's config"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(read, text, said):
    with pytest.raises(ConfigError) as refusal:
        read(text)
    assert said in refusal.value.full_text and "job.toml: " in str(refusal.value)


def test_quotes_keep_a_shells_signs_as_text(read):
    assert read("""command = "bash -c 'a && b > c'" """)["command"] == ["bash", "-c", "a && b > c"]


def test_flags_win_over_variables_and_those_over_the_file():
    flags = {"nodes": 4, "env": ["LR=1"], "data": ["./corpus/=s3://bucket/new"], "output": ["x"]}
    environ = {"BATCHGANG_GRACE": "1m", "BATCHGANG_PER_NODE": "0", "BATCHGANG_OUTPUT": "y"}
    assert merged(READ, from_flags(flags, environ)) == {
        **READ,
        "nodes": 4,
        "env": {**READ["env"], "LR": "1"},
        "data": ["model=job:train/out", "./corpus/=s3://bucket/new"],
        "output": ["x"],
        "grace": "60",
        "per_node": "0",
    }


def test_a_change_takes_the_place_of_its_rival_and_an_empty_one_clears():
    before = {"resume": "a", "env": {"TOKEN": "x", "A": "1"}, "tag": {"t": "1"}}
    after = merged(before, {"from": "b", "secret": {"TOKEN": "id"}, "tag": {}})
    assert after == {"from": "b", "env": {"A": "1"}, "secret": {"TOKEN": "id"}, "tag": {}}
