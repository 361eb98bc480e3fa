"""Looks up a node's on-demand price in AWS's price list. It never guesses one."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from batchgang.aws.cluster import FleetInfo
from batchgang.aws.errors import BOTO_ERRORS
from batchgang.aws.session import Aws

_KEPT_SECONDS = 7 * 24 * 3600


def hourly_price(aws: Aws, fleet: FleetInfo) -> float | None:
    """US dollars per node. None also for reserved capacity, which is paid for jobs or no jobs."""
    if fleet.reservation:
        return None
    cache = _cache_file(aws, fleet.instance_type)
    with suppress(OSError, ValueError, KeyError, TypeError):
        if time.time() - cache.stat().st_mtime < _KEPT_SECONDS:
            return float(json.loads(cache.read_text())["usd_per_hour"])
    try:
        price = on_demand_price(_products(aws, fleet.instance_type))
    except BOTO_ERRORS:
        return None
    if price is not None:
        with suppress(OSError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            cache.write_text(json.dumps({"usd_per_hour": price}))  # if cut short, it is ignored
    return price


def on_demand_price(products: Iterable[str]) -> float | None:
    """The one hourly price in GetProducts' documents. Capacity Blocks are listed at 0."""
    try:
        prices = {
            float(dimension["pricePerUnit"]["USD"])
            for product in map(json.loads, products)
            for term in product["terms"].get("OnDemand", {}).values()
            for dimension in term["priceDimensions"].values()
            if dimension["unit"] == "Hrs"
        } - {0.0}
    except (KeyError, TypeError, ValueError):
        return None
    return prices.pop() if len(prices) == 1 else None


def _products(aws: Aws, instance_type: str) -> list[str]:
    wanted = {
        "instanceType": instance_type,
        "regionCode": aws.region,
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "licenseModel": "No License required",
        "capacitystatus": "Used",
    }
    return aws.pricing.get_products(
        ServiceCode="AmazonEC2",
        Filters=[
            {"Type": "TERM_MATCH", "Field": field, "Value": value}
            for field, value in wanted.items()
        ],
    )["PriceList"]


def _cache_file(aws: Aws, instance_type: str) -> Path:
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    # By endpoint too, so that an imitation of AWS leaves no price behind for the real one.
    source = hashlib.sha256(aws.pricing.meta.endpoint_url.encode()).hexdigest()[:8]
    return Path(folder, "batchgang", "prices", f"{aws.region}-{instance_type}-{source}.json")
