"""`batchgang init`: the files of a new cluster's folder."""

import json
import os
import shlex
import sys
from pathlib import Path

from batchgang_infra.config.load import FILE_NAME
from batchgang_runtime.model.errors import ConfigError

_TEMPLATES = Path(__file__).with_name("templates")
_STARTER = "train.py"

NEXT_STEPS = f"""Next, in the folder with these files:
  batchgang local -- python {_STARTER}    try the script on this machine
  edit {FILE_NAME}                   choose the region, zone and fleets
  npm install -g aws-cdk                if you have no cdk command yet
  cdk bootstrap                         once per account and region
  batchgang doctor                      check that the account has what the deploy needs
  cdk deploy --all                      about $37 a month while idle
  batchgang submit --fleet cpu --nodes 2 -- python {_STARTER}"""


def scaffold(folder: Path) -> list[str]:
    """Returns a line about each file. It never overwrites one."""
    # This environment first, so that it need not be activated; on another machine, the PATH's.
    environment = shlex.quote(str(Path(sys.executable).parent))
    files = {
        FILE_NAME: (_TEMPLATES / FILE_NAME).read_text("utf-8"),
        "app.py": (_TEMPLATES / "app.py.txt").read_text("utf-8"),
        "cdk.json": json.dumps({"app": f'PATH={environment}:"$PATH" python3 app.py'}, indent=2)
        + "\n",
        _STARTER: (_TEMPLATES / "train.py.txt").read_text("utf-8"),
    }
    present = [name for name in files if os.path.lexists(folder / name)]
    try:
        # The user's own config and script are welcome; another app would be deployed in our place.
        for name, sign in (("app.py", b"batchgang_infra"), ("cdk.json", b"app.py")):
            if name in present and sign not in (folder / name).read_bytes():
                raise ConfigError(
                    f"{folder / name} exists and is not batchgang's, so nothing was written",
                    "Use another folder: batchgang init cluster",
                )
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            if name not in present:
                (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot use {error.filename}: {error.strerror}") from None
    return [f"{'kept ' if name in present else 'wrote'} {folder / name}" for name in files]
