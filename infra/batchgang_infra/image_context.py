"""The folder that an image is built from, and the tag that its content gives it. No CDK."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

import batchgang_runtime
from batchgang_infra.model.schema import ImageConfig

_ECR_IMAGE = re.compile(
    r"(?P<registry>(?P<account>\d{12})\.dkr\.ecr\.(?P<region>[a-z0-9-]+)\.amazonaws\.com(\.cn)?)"
    r"/(?P<repository>[^:@]+)"
)


@dataclass(frozen=True)
class ImageContext:
    kind: str
    files: dict[str, bytes]  # by path, laid out as in the checkout
    build_args: dict[str, str]

    @property
    def dockerfile(self) -> str:
        return _dockerfile(self.kind)

    @property
    def tag(self) -> str:
        digests = {path: hashlib.sha256(data).hexdigest() for path, data in self.files.items()}
        content = json.dumps([digests, self.build_args], sort_keys=True)
        return f"{self.kind}-{hashlib.sha256(content.encode()).hexdigest()[:20]}"

    def write(self, folder: Path) -> None:
        for path, data in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
            # Modes do not survive every installer, so they are not taken from the source.
            (folder / path).chmod(0o755 if data.startswith(b"#!") else 0o644)


def image_context(kind: str, image: ImageConfig, requirements: str | None) -> ImageContext:
    """It holds the runtime that is installed here, so edits to the CLI or infra rebuild nothing."""
    files = {
        path: data
        for path, data in read_tree(containers_folder(), "containers").items()
        if not path.endswith(".Dockerfile") or path == _dockerfile(kind)
    }
    files |= read_tree(Path(batchgang_runtime.__file__).parent, "runtime/batchgang_runtime")
    if requirements is not None:
        files["containers/extras/requirements.txt"] = requirements.encode()
    if image.apt:
        files["containers/extras/apt-packages.txt"] = "".join(f"{p}\n" for p in image.apt).encode()
    build_args = {"BASE_IMAGE": image.base, "KEEP_TORCH": "1"} if image.base else {}
    if image.nvcc:
        build_args["NVCC"] = "1"
    return ImageContext(kind, files, build_args)


def containers_folder() -> Path:
    in_wheel = Path(__file__).parent / "containers"
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "containers"


def own_torch() -> str:
    """The version that an image gets unless it has a base."""
    pins = (containers_folder() / "scripts/versions.txt").read_text("utf-8").splitlines()
    return next(each.removeprefix("torch==") for each in pins if each.startswith("torch=="))


def ecr_parts(uri: str) -> dict[str, str] | None:
    """The registry, account, region and repository of an image in a private ECR."""
    found = _ECR_IMAGE.match(uri)
    return found.groupdict() if found else None


def repository_arn(partition: str, parts: dict[str, str]) -> str:
    return "arn:{0}:ecr:{region}:{account}:repository/{repository}".format(partition, **parts)


def _dockerfile(kind: str) -> str:
    return f"containers/{kind}.Dockerfile"


def read_tree(folder: Path, prefix: str) -> dict[str, bytes]:
    return {
        f"{prefix}/{path.relative_to(folder).as_posix()}": path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.parent.name != "__pycache__" and not path.name.startswith(".")
    }
