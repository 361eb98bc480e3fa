"""`batchgang instances`: the catalog, with the types that the config adds."""

import json
from collections.abc import Mapping

from rich.console import Console
from rich.table import Table

from batchgang_infra.config.explain import did_you_mean, nearest
from batchgang_infra.config.load import find_config, load_config
from batchgang_infra.model.catalog import InstanceType, catalog
from batchgang_runtime.model.errors import ConfigError


def show_instances(prefix: str, as_json: bool) -> None:
    known = _known_types()
    chosen = {name: each for name, each in known.items() if name.startswith(prefix.lower())}
    if not chosen:
        raise ConfigError(
            f"no instance type starts with {prefix!r}", did_you_mean(nearest(prefix, known))
        )
    if as_json:
        print(
            json.dumps([{"name": n, **each.model_dump()} for n, each in chosen.items()], indent=2)
        )
    else:
        Console(markup=False, highlight=False).print(_table(chosen))


def _known_types() -> Mapping[str, InstanceType]:
    if (path := find_config()).exists():
        try:
            return load_config(path).config.known_types
        except ConfigError as error:  # this list may be just what its author needs to mend it
            Console(stderr=True, markup=False, highlight=False, soft_wrap=True).print(
                f"warning: listing only the built-in types, because of {error}"
            )
    return catalog()


def _table(types: Mapping[str, InstanceType]) -> Table:
    table = Table("Type", "GPUs", box=None, pad_edge=False)
    for heading in ("vCPUs", "GiB", "NVMe GB", "Gbit/s"):
        table.add_column(heading, justify="right")
    table.add_column("Network")
    for name, each in types.items():
        table.add_row(
            name,
            f"{each.gpus} x {each.gpu_model or 'GPU'}" if each.gpus else "-",
            str(each.vcpus),
            f"{each.memory_gib:g}",
            str(each.nvme_gb or "-"),
            f"{each.network_gbit_s:g}",
            f"{each.efas} x EFA" if each.efas else "TCP, no EFA",
        )
    return table
