import os

from batchgang_runtime.system.processes import table
from support.gang import SLEEP, wait_until


def test_ps_finds_a_marked_process_as_it_must_on_macos(gang):
    run = gang.start(SLEEP, {"MARKER_OF_THIS_TEST": "1"}, start_new_session=True)
    pid = run.process.pid
    marked = [each for each in table.table_from_ps("MARKER_OF_THIS_TEST") if each.marked]
    assert marked == [table.Process(pid, os.getpid(), pid, True)]
    run.process.kill()
    wait_until(lambda: pid not in [each.pid for each in table.table_from_ps("")], "its end")
    run.wait()
