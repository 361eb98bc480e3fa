"""Commands, options, variables and Python names may be added to, but not removed or changed."""

import json
from pathlib import Path

import pytest

from support import public_surface
from support.public_surface import breaks

RELEASED = json.loads((Path(__file__).parent / "released/surface.json").read_text())
needs_cdk = pytest.mark.xdist_group("infra-cdk")


@pytest.mark.parametrize(
    "part", [pytest.param(each, marks=[needs_cdk] * (each == "constructs")) for each in RELEASED]
)
def test_what_was_released_is_unchanged(part):
    assert list(breaks(RELEASED[part], getattr(public_surface, part)())) == []


def released(job, attempt=None, *, follow=False, **more): ...


@pytest.mark.parametrize(
    ("today", "allowed"),
    [
        (lambda job, attempt=None, node=0, *, follow=False, **more: None, True),
        (lambda job, attempt=None, *, follow=False, node=0, **more: None, True),
        (lambda job, attempt=None, *, follow=False, node, **more: None, False),
        (lambda job, node=0, attempt=None, *, follow=False, **more: None, False),
        (lambda job, attempt=1, *, follow=False, **more: None, False),
        (lambda job, attempt, *, follow=False, **more: None, False),
        (lambda name, attempt=None, *, follow=False, **more: None, False),
        (lambda job, /, attempt=None, *, follow=False, **more: None, False),
        (lambda job, *, attempt=None, follow=False, **more: None, False),
        (lambda job, attempt=None, **more: None, False),
        (lambda job, attempt=None, *, follow=False: None, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters_at_its_end(today, allowed):
    found = list(breaks(public_surface.signature(released), public_surface.signature(today)))
    assert (not found) == allowed
