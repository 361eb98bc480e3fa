import asyncio
import json
import threading
from dataclasses import replace

from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import NOT_SAVED, Cause, Note, succeeded
from batchgang_runtime.system import report_store
from batchgang_runtime.system.report_store import ReportStore


def test_a_write_that_timed_out_cannot_bring_a_success_back_later(tmp_path, monkeypatch):
    mount_is_back, written = threading.Event(), threading.Semaphore(0)

    def write_slowly(path, report, real=report_store.write_report):
        mount_is_back.wait()
        real(path, report)
        written.release()

    async def save():
        store = ReportStore(None)
        await store.add_file(str(tmp_path / "report.json"))
        return await store.save_final(Report(succeeded("all ranks exited 0")))

    monkeypatch.setattr(report_store, "write_report", write_slowly)
    monkeypatch.setattr(report_store, "FILE_SYSTEM_TIMEOUT_S", 0.01)
    monkeypatch.setattr(report_store, "_STILL_STUCK_S", 0.01)
    assert asyncio.run(save()).verdict.cause is Cause.NOT_SAVED
    mount_is_back.set()
    assert written.acquire(timeout=60) and written.acquire(timeout=60)
    assert json.loads((tmp_path / "report.json").read_text())["outcome"] == "failed"


def test_a_report_from_before_notes_still_says_what_was_not_saved():
    data = json.loads(Report(succeeded("", "Look.\nAlso, the outputs stayed behind")).to_json())
    del data["notes"], data["cause"]
    verdict = Report.from_json(json.dumps(data)).verdict
    assert verdict.notes == (Note(NOT_SAVED, "Also, the outputs stayed behind"),)
    assert verdict.cause is Cause.UNKNOWN


def test_a_cause_from_a_later_version_does_not_spoil_the_report():
    report = Report(succeeded("done"))
    later = report.to_json().replace('"completed"', '"of-a-new-kind"')
    assert Report.from_json(later).verdict == replace(report.verdict, cause=Cause.UNKNOWN)
