import json


def test_a_submitted_bench_gives_a_table_json_and_pages(aws):
    words = ["--fleet", "cpu", "--nodes", "3", "--collectives", "all_reduce", "-e", "4K"]
    done = aws.run("bench", *words, "--all-pairs", "--json", "--html", "bench.html")
    assert done.returncode == 0, done.stderr
    assert "busbw" in done.stderr
    report = json.loads(done.stdout)
    assert [row["size_bytes"] for row in report["bench"]["rows"]] == [1024, 4096]
    assert {(each["a"], each["b"]) for each in report["check"]["pairs"]} == {(0, 1), (0, 2), (1, 2)}
    page = (aws.folder / "bench.html").read_text()
    assert "line rate: " in page

    assert "busbw" in aws.run("report", "bench", "--html", "again.html").stdout
    assert (aws.folder / "again.html").read_text() == page
    (aws.folder / "saved.json").write_text(done.stdout)
    compared = aws.run("compare", "saved.json", "bench", "--html", "both.html")
    assert compared.stdout.count("+0%") == 4, compared.stderr
    assert "Dotted lines" in (aws.folder / "both.html").read_text()
