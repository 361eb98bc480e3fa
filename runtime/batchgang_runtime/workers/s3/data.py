"""Puts an S3 prefix on this node's own disk."""


def stage_data(*arguments: str) -> object:
    raise NotImplementedError
