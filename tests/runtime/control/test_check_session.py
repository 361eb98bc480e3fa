import asyncio
from types import SimpleNamespace

import pytest

from batchgang_runtime.coordinator.check.session import CheckEndedError, Session
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.protocol import check


def test_trouble_just_after_a_ranks_news_ends_the_trial():
    async def next_change(deadline):
        assert not gang.troubled, "it waits for news that will never come"
        asyncio.get_running_loop().call_soon(setattr, gang, "troubled", True)

    gang = SimpleNamespace(
        own=SimpleNamespace(gpus=0, nodes=1),
        options=SimpleNamespace(check_timeout=None),
        layout=Layout(1, 0, 1),
        roster=SimpleNamespace(address_of=str, send=lambda node, order: None),
        troubled=False,
        next_change=next_change,
    )
    session = Session(gang)
    session.on_message(0, check.NodeFacts(1, 2, "2.13.0"))
    with pytest.raises(CheckEndedError):
        asyncio.run(session.run_trials([[0]], check.GANG, 1))
