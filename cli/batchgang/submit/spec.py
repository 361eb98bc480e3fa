"""A job as its user asks for it, and all that can be found wrong with it without AWS."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from batchgang.aws.limits import MOST_ATTEMPTS
from batchgang.watch.explain.secrets import is_a_token
from batchgang.watch.jobs.submission import Submission
from batchgang_infra.names import TAG_TEXT
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.gang_size import GangSize
from batchgang_runtime.model.options import OPTIONS, read_options, resolve_options
from batchgang_runtime.model.secret_reference import SecretReference

DEFAULT_RETRIES = 1
MAX_RETRIES = MOST_ATTEMPTS - 1
SHORTEST_TIMEOUT_S = 60
LONGEST_TIMEOUT_S = 2**31 - 1
_TIMEOUT_S = range(SHORTEST_TIMEOUT_S, LONGEST_TIMEOUT_S + 1)
_MAX_ARGUMENT_BYTES = 128 * 1024  # Linux starts no program with a longer argument or variable


@dataclass(frozen=True)
class JobSpec:
    """Making one raises ConfigError if a value is bad."""

    command: Sequence[str]
    nodes: int = 1
    fleet: str | None = None  # None: the cluster's only one
    name: str | None = None  # None: after the command
    folder: Path | None = None  # becomes the nodes' working folder
    env: Mapping[str, str] = field(default_factory=dict)  # for the check and the ranks
    secrets: Mapping[str, str] = field(default_factory=dict)  # Secrets Manager ids, by variable
    variables: Mapping[str, str] = field(default_factory=dict)  # for batchgang-node itself
    requirements: str | None = None  # a file in `folder`
    image: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    timeout_s: int | None = None
    retries: int = DEFAULT_RETRIES
    checkpoint_id: str | None = None
    copy_checkpoints: str | None = None  # a checkpoint folder's id or absolute path
    max_cost: float | None = None  # in US dollars
    after: Sequence[str] = ()  # the ids of unfinished jobs that must succeed first
    all_before: frozenset[str] = frozenset()  # those, and the ones that they wait for
    stored_links: Mapping[str, str] | None = None  # if `folder` holds an earlier upload, its links
    submission: Submission | None = None  # None for the jobs of `bench`, `accept` and `shared`

    def __post_init__(self) -> None:
        if isinstance(self.command, str):
            raise ConfigError("the command must be a list of words, like ['python', 'train.py']")
        for position, word in enumerate(self.command):
            _check_passable(f"word {position + 1} of the command", word)
        for name, value in self.env.items():
            _check_variable("--env", name)
            _check_passable(f"--env {name}", value, len(name) + 1)
        for name, secret in self.secrets.items():
            _check_secret(name, secret, self.env)
        for key, value in self.tags.items():
            _check_tag(key, value)
        self._check_numbers()
        self._check_names()

    @property
    def job_name(self) -> str:
        """By default the script's or module's name, else the program's."""
        words = list(self.command)
        scripts = [word for word in words if re.fullmatch(r"[^-\s]\S*\.(py|sh|sbatch|slurm)", word)]
        modules = [after for word, after in pairwise(words) if word == "-m"]
        named = next(iter([Path(each).stem for each in scripts] + modules + words), "")
        plain = re.sub("[^A-Za-z0-9_]+", "-", Path(named).name).strip("-_")[:64]
        return self.name or plain or "job"

    @property
    def size(self) -> GangSize:
        """Raises ConfigError."""
        return GangSize.asked_for(self.nodes, resolve_options({}, self.variables))

    def _check_numbers(self) -> None:
        if not isinstance(self.nodes, int) or self.nodes < 1:
            raise ConfigError(f"--nodes is {self.nodes!r}, but must be a whole number from 1")
        if self.retries not in range(MAX_RETRIES + 1):
            raise ConfigError(f"--retries is {self.retries!r}, but Batch allows 0 to {MAX_RETRIES}")
        if self.timeout_s is not None and int(self.timeout_s) not in _TIMEOUT_S:
            raise ConfigError(
                f"--timeout is {self.timeout_s} s, but Batch allows 60 s to 68 years",
                "A bare number is seconds; 90m, 12h and 2d work too.",
            )

    def _check_names(self) -> None:
        if self.name is not None and not re.fullmatch(r"[^\W_][\w-]{0,127}", self.name, re.ASCII):
            raise ConfigError(
                f"--name is {self.name[:140]!r}, but Batch allows up to 128 letters, digits, "
                "- and _, starting with a letter or digit"
            )
        image = self.image
        if image is not None and not re.fullmatch(r"[^\W_][\w./:@-]{0,254}", image, re.ASCII):
            raise ConfigError(f"--image is {image[:140]!r}, but must be like registry/name:tag")
        if image and re.match(r"\w+://", image):
            raise ConfigError(
                f"--image is {image!r}, but must not start with {image.split(':')[0]}"
            )
        if self.requirements is not None and self.folder is None:
            raise ConfigError("--requirements travels with the folder, so --no-upload rules it out")


def option_variables(flags: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, str]:
    """The job options that the user gave, and no others, so that the fleet's defaults hold."""
    resolve_options(flags, environ)
    given = read_options(OPTIONS, flags, environ)
    return {
        option.variable: "\n".join(option.texts_of(given[option.name]))
        for option in OPTIONS
        if option.name in given and option.name != "report"  # that file is on this machine
    }


def _check_passable(what: str, text: str, beside_bytes: int = 0) -> None:
    if not isinstance(text, str):
        raise ConfigError(f"{what} must be text, not {type(text).__name__}")
    try:
        size = len(os.fsencode(text)) + beside_bytes
    except UnicodeEncodeError:
        raise ConfigError(f"{what} is not valid Unicode") from None
    if "\0" in text:
        raise ConfigError(f"{what} holds a NUL character, which no program can be given")
    if size >= _MAX_ARGUMENT_BYTES:
        raise ConfigError(f"{what} is {size:,} bytes, over Linux's 128 KiB", "Put it in a file.")


def _check_variable(flag: str, name: str) -> None:
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
        # Not echoed: it may be a value that lost its name.
        raise ConfigError(
            f"{flag} needs a name of letters, digits and _, not starting with a digit"
        )
    if name.startswith("AWS_BATCH"):
        raise ConfigError(f"{flag} {name}: names that start with AWS_BATCH are Batch's own")
    for option in OPTIONS:
        if name == option.variable:
            raise ConfigError(f"{flag} {name} would reach only the ranks: use {option.flag}")


def _check_secret(name: str, secret: str, env: Mapping[str, str]) -> None:
    _check_variable("--secret", name)
    if name in env:
        raise ConfigError(f"{name} is given by both --env and --secret")
    advice = "Store the value with `aws secretsmanager create-secret`, and pass its name."
    secret_id = SecretReference.parse(secret).secret_id
    if not re.fullmatch(r"(arn(:[\w-]*){5}:)?[\w/+=.@!-]{1,1024}", secret_id, re.ASCII):
        raise ConfigError(
            f"--secret {name} needs a secret's name or ARN after the =",
            f"{advice} For one key of a JSON secret, pass {name}=ID:KEY:: with all three colons.",
        )
    if os.environ.get(name) == secret:
        raise ConfigError(f"--secret {name} was given the value of ${name}, not an id", advice)
    if is_a_token(secret_id):
        raise ConfigError(
            f"--secret {name} seems to have been given a token, not an id",
            f"{advice} If that is its name, pass its ARN.",
        )


def _check_tag(key: str, value: str) -> None:
    if key.lower().startswith(("aws:", "batchgang:")):
        raise ConfigError(f"--tag {key[:140]}: keys that start with aws: or batchgang: are taken")
    fits = isinstance(value, str) and re.fullmatch(TAG_TEXT + "{0,256}", value)
    if not fits or not re.fullmatch(TAG_TEXT + "{1,128}", key):
        raise ConfigError(
            f"--tag {key[:140]!r} must have a key of 1 to 128 and a value of up to 256 letters, "
            "digits, spaces and _.:/=+@-"
        )
