import io
import os
import random
import subprocess
import tarfile
import tracemalloc

import pytest

from batchgang import notices as notices_module
from batchgang.notices import Notices
from batchgang.submit import folder as folder_module
from batchgang.submit.archive import code_key, pack
from batchgang.submit.describe import command_warnings
from batchgang.submit.folder import list_folder
from batchgang.submit.spec import JobSpec
from batchgang_runtime.model.errors import ConfigError


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def write(root, *names, text="x"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def sent(root):
    return {e.name for e in list_folder(root).entries if e.target or (root / e.name).is_file()}


def git(root, *words):
    return subprocess.run(["git", *words], cwd=root, check=True, capture_output=True).stdout


def key(root):
    return code_key(list_folder(root), int)


def unpacked(root):
    file, target = io.BytesIO(), root.with_name("unpacked")
    pack(list_folder(root), file, int)
    file.seek(0)
    with tarfile.open(fileobj=file) as tar:
        tar.extractall(target, filter="tar")
    return target


def test_credentials_and_tooling_stay_at_home_with_a_notice(root):
    kept = {"train.py", ".env.example", "env/__init__.py", "keys.py"}
    write(root, *kept, ".env", "conf/.env.prod", "conf/Deploy.PEM", "id_ed25519", ".aws/config")
    write(root, ".git/HEAD", "py311/pyvenv.cfg", "conda/conda-meta/history", "__pycache__/a.pyc")
    os.mkfifo(root / "pipe")
    assert sent(root) == kept
    assert list_folder(root).notices == [
        "left out (they may hold credentials): "
        ".aws/, .env, id_ed25519, conf/.env.prod, conf/Deploy.PEM",
        "left out (version control and installed packages): .git/, conda/, py311/",
        "left out (neither files, folders nor links): pipe",
    ]


def test_own_rules_win_over_gits_but_bring_a_key_only_by_name(root):
    write(root, "notes.md", "data/small.csv", "data/.env", "ca.pem", "own.pem", "conf/.env")
    write(root, ".gitignore", text="data/\n")
    write(root, ".batchgangignore", text="\ufeff*.md\r\n!data/\r\n!ca.pem\r\n!conf/*\r\n.*ignore")
    assert sent(root) == {"data/small.csv", "ca.pem"}


def test_ignore_rules_agree_with_git(root):
    names = ["a", "b", "a.py", "b.log"]
    parts = ["a", "b", "*", "**", "*.py", "*.log", "?", "[ab]"]
    git(root, "init", "-q")
    write(root, *(f"{d}{n}" for d in ("", "a/", "b/", "a/a/") for n in names[2:]), "a/b", "b/a/a")
    chance = random.Random(4)

    def pattern():
        body = "/".join(chance.choices(parts, k=chance.choice([1, 1, 2, 3])))
        return chance.choice(["", "", "!", "/", "!/"]) + body + chance.choice(["", "", "/"])

    for _ in range(150):
        rules = {d: "\n".join(pattern() for _ in range(3)) for d in ("", "a/")}
        for folder, text in rules.items():
            write(root, f"{folder}.gitignore", text=text + "\n[z-a\n\\\n# a\n")
        listed = git(root, "ls-files", "-zo", "--exclude-standard").decode().split("\0")[:-1]
        assert sent(root) == set(listed), rules


def test_the_repository_around_the_folder_counts(root):
    git(root, "init", "-q")
    write(root, ".gitignore", text="*.log\ndata/\n/exp/one/local.txt\n")
    write(root, ".git/info/exclude", text="scratch*\n")
    write(root.parent, ".config/git/ignore", text="*.swp\n")
    inner = root / "exp/one"
    write(inner, "train.py", "a.log", "local.txt", "scratch.py", "a.swp", "data/a.py", "data/big")
    git(inner, "add", "-f", "data/a.py")
    assert sent(inner) == {"train.py", "data/a.py"}
    assert sent(inner / "data") == {"a.py", "big"}


def test_modes_links_and_odd_names_survive(root):
    odd = ["with space", "new\nline", "naïve-数据", "long/" * 40 + "name"]
    write(root, "bin/run.sh", "lib/a.py", *odd)
    write(root.parent, "outside")
    (root / "empty").mkdir()
    (root / "bin/run.sh").chmod(0o4755)
    links = {
        "bin/lib": "../lib",
        "absolute": root / "lib/a.py",
        "roundabout": "../project/lib",
        "dangling": "missing",
        "out": "../outside",
        "bin/through": "lib/../../outside",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    copy = unpacked(root)
    assert (copy / "bin/run.sh").stat().st_mode & 0o7777 == 0o755
    assert all((copy / name).read_text() == "x" for name in odd)
    assert (copy / "empty").is_dir()
    assert {
        name: str((copy / name).readlink()) for name in links if (copy / name).is_symlink()
    } == {
        "bin/lib": "../lib",
        "absolute": "lib/a.py",
        "roundabout": "lib",
        "dangling": "missing",
    }
    assert list_folder(root).notices == [
        "left out (links that lead out of the folder): out, bin/through"
    ]


def test_the_key_follows_content_names_and_modes_but_not_times(root):
    write(root, "a")
    keys = [key(root)]
    os.utime(root / "a", (1, 1))
    write(root, ".env")
    assert key(root) == pack(list_folder(root), io.BytesIO(), int) == keys[0]
    for change in (
        lambda a: a.write_text("y"),
        lambda a: a.chmod(0o700),
        lambda a: a.rename(f"{a}2"),
    ):
        change(root / "a")
        keys.append(key(root))
    assert len(set(keys)) == 4


def test_an_edit_after_listing_is_packed_whole_under_its_own_key(root):
    write(root, "a")
    listing, before = list_folder(root), key(root)
    write(root, "a", text="longer now")
    assert pack(listing, io.BytesIO(), int) == key(root) != before
    (root / "a").unlink()
    with pytest.raises(ConfigError, match="cannot upload a: No such file"):
        code_key(listing, int)


def test_packing_streams(root):
    with (root / "zeros").open("wb") as file:
        file.truncate(40_000_000)
    tracemalloc.start()
    try:
        pack(list_folder(root), io.BytesIO(), int)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def test_a_large_folder_is_refused_by_its_largest_entries(root):
    write(root, "train.py", "runs/a/model.pt", "corpus.bin")
    os.truncate(root / "runs/a/model.pt", 70_000_000_000)
    os.truncate(root / "corpus.bin", 300_000_000)
    with pytest.raises(
        ConfigError, match=r"at least 70\.3 GB, and the limit is 500\.0 MB"
    ) as error:
        list_folder(root)
    assert error.value.advice.split()[:6] == ["70.0", "GB", "runs/", "300.0", "MB", "corpus.bin"]


def test_too_many_files_are_refused(root, monkeypatch):
    monkeypatch.setattr(folder_module, "MAX_ENTRIES", 5)
    write(root, "train.py", *(f"images/{n}" for n in range(9)))
    with pytest.raises(ConfigError, match="the limit is 5 files") as error:
        list_folder(root)
    assert error.value.advice.split()[:3] == ["9", "files", "images/"]


def test_the_home_folder_is_refused(root):
    with pytest.raises(ConfigError, match="not a project's folder"):
        list_folder(root.parent)


def test_paths_that_the_nodes_will_not_find_get_a_warning(root):
    write(root, "train.py", "local.yaml", "conf/a.yaml")
    write(root, ".gitignore", text="local.yaml")

    def warnings(*command):
        return command_warnings(JobSpec(command), list_folder(root))

    assert not warnings("python", "./train.py", "conf/a.yaml", "--out=/shared/a", ".", "x" * 9000)
    assert not warnings("in_the_image.py")
    for command in (["sbatch", "-J", "name", "job"], ["bash", "job.slurm"]):
        assert warnings(*command) == [
            f"the command names {command[-1]}, which is not in the upload"
        ]
    assert warnings("python", "trian.py", "--config=local.yaml", str(root / "conf")) == [
        "the command names trian.py, which is not in the upload",
        "the command names local.yaml, which is not in the upload",
        f"{root}/conf is a path on this machine: make it relative",
    ]


def test_only_long_work_shows_progress(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(notices_module.time, "monotonic", lambda: now[0])
    with Notices().progress("uploading", 9_000_000) as advance:
        for now[0] in (0.5, 2, 3, 13):
            advance(1_000_000)
    assert capsys.readouterr().err.splitlines() == [
        "[batchgang] uploading: 2.0 MB of 9.0 MB",
        "[batchgang] uploading: 4.0 MB of 9.0 MB",
    ]


def test_links_into_the_mounts_are_kept_apart_from_the_archive(root):
    links = {"a": "/shared/x/", "b": "/scratch", "c": "a/y", "d": "/shared-2", "e": "/shared/../x"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    listing = list_folder(root)
    assert listing.links == {"a": "/shared/x", "b": "/scratch", "c": "/shared/x/y"}
    assert not listing.entries and listing.notices[-1].endswith("out of the folder): d, e")
    assert listing.without_links(["a"]).notices[-1].endswith("out of the folder): a, d, e")


@pytest.mark.parametrize("name", [".batchgangignore", ".gitignore"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_ignore_files_are_read_as_windows_saves_them(root, name, encoding):
    write(root, "private/a.csv", "données/b.csv", "train.py")
    (root / name).write_bytes("\ufeffprivate/\r\ndonnées/\r\n".encode(encoding))
    assert sent(root) == {name, "train.py"}


def test_a_comment_may_be_in_any_encoding(root):
    write(root, "private/a.csv")
    (root / ".gitignore").write_bytes("# données\nprivate/\n".encode("cp1252"))
    assert sent(root) == {".gitignore"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("private/\n".encode("utf-16-le"), "line 1 is not UTF-8"),
        ("private/\n".encode("utf-32"), "line 1 is not UTF-8"),
        (b"a/\n" + "private/\r\n".encode("utf-16-le"), "line 2 is not UTF-8"),
        ("a/\ndonnées/\n".encode("cp1252"), "line 2 is not UTF-8"),
        (b"private\\\n", "Write paths with /"),
        (b"data\\private\n", "Write paths with /"),
        (b"[z-a]\n", "line 1 is not a pattern"),
    ],
)
def test_a_rule_that_would_be_passed_over_is_refused(root, content, message):
    (root / ".batchgangignore").write_bytes(content)
    with pytest.raises(ConfigError, match=r"\.batchgangignore: line") as refusal:
        list_folder(root)
    assert message in refusal.value.full_text


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("missing")])
def test_an_ignore_file_that_cannot_be_read_is_refused(root, make):
    make(root / ".batchgangignore")
    with pytest.raises(ConfigError, match=r"\.batchgangignore: (cannot be read|is a pipe)"):
        list_folder(root)


def test_a_worktree_has_its_repositorys_excludes(root):
    git(root, "init")
    git(root, "-c", "user.name=a", "-c", "user.email=a@a.test", "commit", "--allow-empty", "-m.")
    git(root, "worktree", "add", "../other")
    write(root, ".git/info/exclude", text="private\n")
    write(root.with_name("other"), "private", "train.py")
    assert sent(root.with_name("other")) == {"train.py"}
