"""What the main node makes of samples, and the hold after a failure."""

import json
import signal
from dataclasses import replace
from itertools import islice

import pytest

from batchgang_runtime.diagnosis.use.history import History
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import succeeded
from batchgang_runtime.protocol.samples import STEP, NodeSample, RankUse, Room
from support.sampled_gang import GIB, INTERVAL_S, MODEL, full_sample, sampled, with_extra

STEPPING = (RankUse(0, STEP, 10, 2.0, 0.1),)


def feed(job, rounds):
    for samples in rounds:
        for node, sample in samples.items():
            job.tell(node, sample)
        job.advance(INTERVAL_S)


def working(job):
    job.begin(*range(job.layout.world_size), works=True)
    return job


def test_a_straggler_is_warned_of_once_is_in_the_report_and_stops_nothing(in_memory):
    job = working(in_memory(3).start().until_training())
    gang = sampled(with_extra(MODEL, 0.1, [2], from_s=20))
    feed(job, (samples for _, samples in islice(gang, 60)))
    assert job.finish() == [0, 0, 0]
    report = Report.from_json(job.report.to_json())
    assert report == job.report
    [warning], [late], [mark] = report.warnings, report.stragglers, report.timeline.marks
    assert warning.startswith("rank 2 (node 2) is a straggler") and mark.text == warning
    assert (late.node, late.rank, late.place, late.at_s) == (2, 2, MODEL, mark.at_s)
    pace, tracks = report.timeline.pace, report.timeline.tracks
    assert (pace[2], pace[-2]) == pytest.approx((1 / 0.105, 1 / 0.205), rel=0.02)
    assert [round(each.at_work[-2], -1) for each in tracks] == [50, 50, 100]


def test_a_job_without_stragglers_has_an_empty_list(in_memory):
    job = in_memory().start().until_training()
    job.finish()
    assert json.loads(job.report.to_json())["stragglers"] == []


def test_idle_gpus_are_warned_of_after_five_minutes_and_unknown_ones_never(in_memory):
    job = working(in_memory(3).start().until_training())
    samples = dict(enumerate(full_sample(STEPPING * 2, busy=each) for each in (0.9, 0.0, None)))
    feed(job, [samples] * 58)
    assert not job.main.console.warnings
    feed(job, [samples] * 100)
    assert job.main.console.warnings == [
        "2 of 6 GPUs have been idle for 5 min, and are paid for: GPUs 0, 1 of node 1"
    ]


@pytest.mark.parametrize(
    ("field", "name"),
    [("memory", "memory"), ("shared_memory", "/dev/shm"), ("scratch", "scratch space")],
)
@pytest.mark.parametrize(
    ("used_gib", "said"),
    [
        ([93] * 9, "7 GiB of 100 GiB is left"),
        (range(50, 70, 2), "38 GiB of 100 GiB is left, which at this rate lasts 1 min"),
        ([60, 85] * 9, None),
        (range(10, 40, 3), None),
    ],
)
def test_what_is_about_to_run_out_is_warned_of_once(in_memory, field, name, used_gib, said):
    job = working(in_memory(2).start().until_training())
    feed(job, ({1: NodeSample(**{field: Room(each * GIB, 100 * GIB)})} for each in used_gib))
    assert job.main.console.warnings == [f"{name} is running out on node 1: {said}"] * bool(said)


def test_samples_are_dropped_while_the_way_to_the_main_node_is_blocked(in_memory):
    job = working(in_memory(2, node_timeout=600).start().until_training())
    job.nodes[1].cut_off()
    feed(job, [{1: full_sample(STEPPING * 8)}] * 40)
    assert sum(end.get_write_buffer_size() for end in job.nodes[1].host.ends) < 10_000


def test_a_sample_that_comes_as_the_ranks_stop_is_no_news(in_memory):
    job = in_memory(2).start().until_training()
    job.nodes[1].ranks.last_words.append(NodeSample(memory=Room(99, 100)))
    assert job.finish() == [0, 0]
    assert job.report.warnings == ()


def test_the_verdict_says_what_share_of_the_paid_time_trained(in_memory):
    job = in_memory(4, spares=1)
    for node in job.nodes:
        node.behaviour.stage_s = 200
    working(job.start().until_gang_is(0, 1, 2))
    job.advance(1000 - job.now)
    job.finish()
    said = "Training had 60% of the paid time: 4 nodes for 16 min, from the main node's start."
    assert job.report.render().splitlines()[-1] == said


def test_a_hang_and_a_restart_are_not_training_and_the_timeline_shows_them(in_memory):
    job = working(in_memory(2, restarts=1, hang_timeout=300).start().until_training())
    job.advance(100)
    job.begin(1)
    job.wait_in_collective(0)
    working(job.until_training(1)).advance(100)
    job.finish()
    timeline = job.report.timeline
    assert timeline.trained_share == pytest.approx(0.4, abs=0.03)
    assert [each.name for each in timeline.phases].count("training") == 2
    [recovery] = [each for each in timeline.marks if each.kind == "recovery"]
    assert recovery.text.startswith("Every rank was restarted") and 400 <= recovery.at_s < 420


def test_a_weeks_history_is_small_and_keeps_the_node_that_stood_out():
    history, week_s = History(INTERVAL_S), 7 * 86400
    samples = {node: full_sample(STEPPING) for node in range(200)}
    for at_s in range(0, week_s, 1200):
        idle = {137: full_sample(STEPPING, busy=0.1)} if at_s > week_s / 2 else {}
        history.add(samples | idle, at_s)
        history.mark("warning", f"at {at_s} " + "x" * 100, at_s)
        history.enter(f"phase {at_s}", at_s)
    timeline = history.timeline(week_s, 200, 0, named=[190])
    assert len(Report(succeeded("a week"), timeline=timeline).to_json()) < 200_000
    assert set(timeline.pace) == {2.0} and 60 <= len(timeline.pace) <= 120
    assert len(timeline.pace) * timeline.bucket_s == pytest.approx(week_s, rel=0.02)
    tracks = {each.node: each.gpu_busy for each in timeline.tracks}
    assert 190 in tracks and (tracks[137][0], tracks[137][-1]) == (97, 10)
    assert (timeline.marks[0].at_s, timeline.marks[-1].at_s) == (0, at_s)


def held(in_memory, **options):
    job = in_memory(2, submitted=True, hold_on_failure=1800, **options).start().until_training()
    job.exit(1, 7)
    job.until(lambda: "holding 2 nodes" in job.main.output)
    return job


def test_a_secret_that_a_rank_quotes_is_in_nothing_that_is_stored(in_memory, tmp_path):
    job = in_memory(3, submitted=True, spares=1, restarts=1, hold_on_failure=1800)
    job.main.job = replace(job.main.job, live_file=tmp_path / "live.json")
    job.main.behaviour.secrets = {"TOKEN": "hush-hush"}
    job.start().until_gang_is(0, 1)
    for generation in (0, 1):
        job.until(lambda n=generation: job.nodes[1].ranks.generation == n)
        job.advance(5)
        job.exit(1, 1, f"ValueError: hush-hush is refused, try {generation}")
    job.until(lambda: "holding" in job.main.output)
    job.advance(10)
    live = (tmp_path / "live.json").read_text()
    assert "${TOKEN} is refused" in json.loads(live)["failure"]
    for stored in (live, job.main.s3.lineups[-1], job.stored_reports[-1]):
        assert "${TOKEN} is refused, try 0" in stored and "hush" not in stored


def test_a_hold_comes_after_the_verdict_and_the_uploads_and_ends_in_time(in_memory):
    job = held(in_memory)
    assert job.stored_report.verdict.exit_code == 7
    assert all(node.s3.uploaded_at for node in job.nodes)
    assert "FAILED: rank 1 (node 1) exited with code 7" in job.main.output
    assert "for 30 min, which bills up to 1 node-hours" in job.main.output
    assert "batchgang shell job-1 --node 1" in job.main.output
    job.advance(1790)
    assert [node.code for node in job.nodes] == [None, None]
    job.advance(20)
    assert [node.code for node in job.nodes] == [7, 7]


@pytest.mark.parametrize("child_is_lost", [False, True])
def test_a_cancel_ends_a_hold_at_once_and_the_verdict_stands(in_memory, child_is_lost):
    job = held(in_memory)
    job.nodes[1].kill() if child_is_lost else job.nodes[1].signal(signal.SIGTERM)
    job.advance(60)
    job.main.signal(signal.SIGTERM)
    job.advance(5)
    assert job.main.code == job.stored_report.verdict.exit_code == 7


@pytest.mark.parametrize(
    ("end", "code"),
    [
        (lambda job: job.finish(), 0),
        (lambda job: job.nodes[1].kill(), 75),
        (lambda job: job.main.signal(signal.SIGTERM), 143),
        (lambda job: (job.exit(1, 7), job.main.signal(signal.SIGTERM, after_s=1)), 7),
    ],
)
def test_no_other_ending_is_held(in_memory, end, code):
    job = in_memory(2, submitted=True, hold_on_failure=1800).start().until_training()
    end(job)
    job.advance(60)
    assert job.main.code == code and "holding" not in job.main.output
