"""The CDK app: `cdk deploy --all`, or `cdk deploy --all --app "python -m batchgang_infra.app"`."""

import json
import sys
from pathlib import Path
from typing import Any

from batchgang_infra.config.load import load_config
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.verdict import EXIT_MISCONFIGURED


def feature_flags() -> dict[str, Any]:
    """Pinned here, so that every cluster's cdk.json can do without them. Its own still win.

    They are what CDK recommends, except those that would strip a default security group, leave a
    log group behind, send more usage data, or let a newer CDK's advice block a deploy.
    """
    flags: dict[str, Any] = json.loads(Path(__file__).with_name("feature_flags.json").read_bytes())
    return flags


def main() -> None:
    try:
        project = load_config()
    except ConfigError as error:
        print(error.full_text, file=sys.stderr)
        sys.exit(EXIT_MISCONFIGURED)

    # Only now, so that a mistake is reported without the seconds that CDK takes to load.
    from aws_cdk import App

    from batchgang_infra.stacks import add_stacks

    app = App(context=feature_flags())
    add_stacks(app, project)
    app.synth()


if __name__ == "__main__":
    main()
