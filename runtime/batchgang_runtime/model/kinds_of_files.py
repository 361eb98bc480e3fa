"""The files that travel neither to a node nor back unless the user names them."""

import re
from fnmatch import translate

from batchgang_runtime.model.variables import RUNS


def _named(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns.split())), re.IGNORECASE)


_CREDENTIALS = _named(
    ".env .env.* *.env .envrc *.pem *.key *.p12 *.pfx *.ppk id_rsa* id_dsa* id_ecdsa* id_ed25519* "
    ".aws .ssh .gnupg .kube .netrc .pypirc .npmrc .git-credentials"
)
_SAMPLES = _named("*.example *.sample *.template")
TOOLING = _named(".git .hg .svn .venv .tox .nox .pixi node_modules")
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")  # by name, `env/` may well be the user's package
CLUTTER = _named(
    "__pycache__ .mypy_cache .pytest_cache .ruff_cache .ipynb_checkpoints .DS_Store cdk.out " + RUNS
)

# What a job downloads or compiles, and can get again.
CACHES = _named(
    ".cache .triton .nv .deepspeed_cache torchinductor_* torch_extensions *.egg-info "
    "models--*--* datasets--*--* .locks"
)
CACHE_MARK = "CACHEDIR.TAG"
CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"),
    *("PIP_CACHE_DIR", "UV_CACHE_DIR"),
)


def may_hold_credentials(name: str) -> bool:
    return bool(_CREDENTIALS.match(name) and not _SAMPLES.match(name))
