import contextlib
import socket

from batchgang_runtime.protocol.control import Exited, Heartbeat, Signalled
from batchgang_runtime.protocol.wire import encode
from support.gang import NO_CHECK, NOTHING, exit_codes, python

TOKEN = {"BATCHGANG_TOKEN": "open-sesame"}


def framed(body):
    return len(body).to_bytes(4, "big") + body


JUNK = [
    b"",
    b"GET / HTTP/1.1\r\n\r\n",
    b"\xff" * 5_000_000,
    framed(b'{"type": "Hello", "node": 1}')[:-5],
    framed(b'{"type": "Hello", "node": 1}'),
    framed(b"[" * 10_000),
    framed(b"\xff\xfe"),
    encode(Heartbeat()) * 1000,
    encode(Signalled(15)),
    encode(Exited(0, 1, False, False, "", "", False, False, 0)),
]


def test_junk_and_idle_connections_are_dropped_before_and_during_the_job(gang):
    command = python("print('up')\nwhile not os.path.exists('go'): time.sleep(0.02)")
    main = gang.node(0, 2, command, *NO_CHECK)
    main.wait_for("waiting for node 1")
    with contextlib.ExitStack() as held:

        def pester():
            for junk in JUNK + [b"\0"] * 80:
                stranger = held.enter_context(
                    socket.create_connection(("127.0.0.1", gang.port), 30)
                )
                with contextlib.suppress(ConnectionError):
                    stranger.sendall(junk)

        pester()
        child = gang.node(1, 2, command, *NO_CHECK)
        main.wait_for("] up")
        pester()
        (gang.folder / "go").touch()
        assert exit_codes([main, child]) == [0, 0]
    assert 1 <= main.output.count("dropped a stranger") <= 5


def test_a_node_from_elsewhere_is_turned_away_and_the_job_goes_on(gang):
    main = gang.node(0, 2, NOTHING, *NO_CHECK, env=TOKEN)
    stranger = gang.node(1, 3, NOTHING, *NO_CHECK, env={"BATCHGANG_TOKEN": "guéss"})
    assert stranger.wait() == 78
    assert "wrong token" in stranger.verdict
    child = gang.node(1, 2, NOTHING, *NO_CHECK, env=TOKEN)
    assert exit_codes([main, child]) == [0, 0]
    assert "open-sesame" not in main.output + stranger.output + gang.report_file.read_text()
