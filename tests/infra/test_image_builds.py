"""What goes into an image's tag, and the stack that builds it."""

import json
import os
import shutil
import subprocess

import pytest
from sample_configs import ECR_REGISTRY, OWN, PREBUILT, STARTER, WITHOUT_SHARED, config, fleet
from synthesis import ACCOUNT, needs_cdk, synthesize

import batchgang_runtime
from batchgang_infra import image_context as contexts
from batchgang_infra.model.schema import ImageConfig

BUILD = "Custom::CDKContainerImageBuild"


def context(kind="gpu", requirements=None, **keys):
    return contexts.image_context(kind, ImageConfig(**keys), requirements)


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Small ones, in the place of the checkout's."""
    names = ["containers/gpu.Dockerfile", "containers/cpu.Dockerfile", "runtime/__init__.py"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(contexts, "containers_folder", lambda: tmp_path / "containers")
    monkeypatch.setattr(batchgang_runtime, "__file__", str(tmp_path / "runtime/__init__.py"))
    return tmp_path


def test_a_tag_ignores_dates_modes_places_and_litter(sources, monkeypatch):
    tag = context().tag
    os.utime(sources / "runtime/__init__.py", (0, 0))
    (sources / "containers/gpu.Dockerfile").chmod(0o755)
    (sources / "containers/cpu.Dockerfile").write_text("another image's")
    (sources / "runtime/__pycache__").mkdir()
    (sources / "runtime/__pycache__/main.pyc").touch()
    (sources / "containers/.DS_Store").touch()
    shutil.move(sources / "containers", sources / "elsewhere")
    monkeypatch.setattr(contexts, "containers_folder", lambda: sources / "elsewhere")
    assert context().tag == tag


def test_a_tag_follows_everything_that_goes_into_the_image(sources):
    tags = [
        context().tag,
        context("cpu").tag,
        context(requirements="einops").tag,
        context(requirements="einops==0.8").tag,
        context(apt=["ffmpeg"]).tag,
        context(base="ours:1").tag,
        context(nvcc=True).tag,
    ]
    for name in ("containers/gpu.Dockerfile", "runtime/__init__.py", "runtime/new.py"):
        (sources / name).write_text("edited")
        tags.append(context().tag)
    assert len(set(tags)) == len(tags)


@pytest.mark.parametrize("kind", ["gpu", "cpu"])
def test_a_context_has_what_its_dockerfile_copies_and_the_users_extras(tmp_path, kind):
    built = context(kind, "einops\n", apt=["ffmpeg", "git"], base="ours:1", nvcc=kind == "gpu")
    built.write(tmp_path)
    lines = [line.split() for line in (tmp_path / built.dockerfile).read_text().splitlines()]
    copied = [words[1] for words in lines if words[:1] == ["COPY"]]
    assert "runtime/batchgang_runtime" in copied
    assert all((tmp_path / each).exists() for each in copied)
    declared = {words[1].partition("=")[0] for words in lines if words[:1] == ["ARG"]}
    assert {"BASE_IMAGE", "KEEP_TORCH"} <= built.build_args.keys() <= declared
    assert (tmp_path / "containers/extras/requirements.txt").read_text() == "einops\n"
    assert (tmp_path / "containers/extras/apt-packages.txt").read_text() == "ffmpeg\ngit\n"


@needs_cdk
@pytest.mark.parametrize("kind", ["gpu", "cpu"])
def test_a_fleet_runs_the_image_that_the_deploy_builds(kind):
    starter = synthesize(STARTER)
    build = starter.images.one(BUILD, kind)
    assert f"--file containers/{kind}.Dockerfile --platform linux/amd64" in build["buildCommand"]
    repository = starter.images.one("ECR::Repository")["RepositoryName"]
    assert starter.fleet(kind).container["Image"] == (
        f"{ACCOUNT}.dkr.ecr.us-east-1.amazonaws.com/{repository}:{build['imageTag']}"
    )
    builder = starter.images.one("CodeBuild::Project")
    assert builder["Environment"]["ComputeType"] == "BUILD_GENERAL1_LARGE"
    assert "pre_build" not in builder["Source"]["BuildSpec"]


@needs_cdk
def test_a_prebuilt_image_is_used_as_it_is():
    assert synthesize(OWN).fleet("cpu").container["Image"] == PREBUILT
    assert not synthesize(OWN).images.all(BUILD, "cpu")
    assert not synthesize(WITHOUT_SHARED).images.all("CodeBuild::Project")


@needs_cdk
def test_a_base_in_another_ecr_gets_a_login_and_the_right_to_pull():
    images = synthesize(OWN).images
    assert f"BASE_IMAGE={ECR_REGISTRY}/team/torch:2" in images.one(BUILD)["buildCommand"]
    phases, usual = (
        json.loads(each.one("CodeBuild::Project")["Source"]["BuildSpec"])["phases"]
        for each in (images, synthesize(STARTER).images)
    )
    assert phases.pop("pre_build")["commands"] == [
        "aws ecr get-login-password --region us-west-2 | "
        f"docker login --username AWS --password-stdin {ECR_REGISTRY} || true"
    ]
    assert phases == usual
    pulled = [
        statement["Resource"]
        for policy in images.all("IAM::Policy")
        for statement in policy["PolicyDocument"]["Statement"]
        if "ecr:BatchGetImage" in statement["Action"]
    ]
    assert "arn:aws:ecr:us-west-2:444455556666:repository/team/torch" in pulled


@needs_cdk
def test_one_build_runs_at_a_time_and_an_image_without_a_tag_expires():
    images = synthesize(STARTER).images
    assert images.one(BUILD, "cpu").id in images.one(BUILD, "gpu").raw["DependsOn"]
    policy = json.loads(images.one("ECR::Repository")["LifecyclePolicy"]["LifecyclePolicyText"])
    assert [each["selection"]["tagStatus"] for each in policy["rules"]].count("untagged") == 1


def run_build(images, folder, *, failing):
    """As CodeBuild does: one shell, which stops at the first command that fails."""
    spec = json.loads(images.one("CodeBuild::Project")["Source"]["BuildSpec"])
    for name in ("aws", "docker", "unzip"):
        (folder / name).write_text(
            f'#!/bin/sh\necho "{name} $*" >>"$calls"\n! echo "{name} $*" | grep -qE "$failing"\n'
        )
        (folder / name).chmod(0o755)
    variables = {
        "PATH": f"{folder}:{os.defpath}",
        "calls": str(folder / "calls"),
        "failing": failing,
        "repositoryUri": "registry.invalid/batchgang/research",
        "repositoryRegion": "us-east-1",
        "imageTag": "cpu-1",
        "buildCommand": "docker buildx build .",
    }
    script = "".join(
        f"{each}\n[ $? = 0 ] || exit 1\n" for each in spec["phases"]["build"]["commands"]
    )
    done = subprocess.run(["sh", "-c", script], cwd=folder, env=variables, timeout=120)
    return done.returncode, (folder / "calls").read_text().splitlines()


PUSH = "docker push registry.invalid/batchgang/research:cpu-1"


@needs_cdk
def test_a_rollback_does_not_build_the_old_tag_again(tmp_path):
    assert run_build(synthesize(STARTER).images, tmp_path, failing="docker") == (
        0,
        [
            "aws ecr describe-images --region us-east-1 --repository-name batchgang/research "
            "--image-ids imageTag=cpu-1"
        ],
    )


@needs_cdk
@pytest.mark.parametrize(
    ("also_failing", "is_pushed"),
    [("nothing", True), ("ecr-public|public.ecr.aws", True), ("buildx build", False)],
)
def test_a_new_tag_is_built_with_or_without_ecr_public(tmp_path, also_failing, is_pushed):
    failing = f"describe-images|{also_failing}"
    code, calls = run_build(synthesize(STARTER).images, tmp_path, failing=failing)
    assert (code == 0, PUSH in calls) == (is_pushed, is_pushed)


@needs_cdk
@pytest.mark.parametrize("region", ["us-gov-west-1", "cn-north-1"])
def test_a_partition_without_ecr_public_is_not_asked_for_it(region):
    elsewhere = config(region=region, zone=f"{region}a", fleets={"cpu": fleet("c6i.large")})
    for data, expected in ((elsewhere, False), (STARTER, True)):
        text = json.dumps(synthesize(data).images.raw)
        assert ("ecr-public" in text, "RegistryPublicReadOnly" in text) == (expected, expected)


@needs_cdk
def test_a_submitter_may_look_for_a_prebuilt_image():
    policy = synthesize(WITHOUT_SHARED).cluster.one("IAM::ManagedPolicy")["PolicyDocument"]
    (looking,) = [each for each in policy["Statement"] if each["Action"] == "ecr:DescribeImages"]
    assert "arn:aws:ecr:us-west-2:444455556666:repository/team/ready" in looking["Resource"]
