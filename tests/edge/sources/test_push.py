import io
import json
import shutil
import subprocess
import threading
import urllib.error
import urllib.request

import numpy as np
import pytest
from PIL import Image
from tools import hanet, hanet_events, some_frames, write_images

from hanet.edge import FaultEvent, FindingEvent, FrameEvent, HanetError, Monitor, PushSource, Study, choose_engine
from hanet.edge.inference.running import InProcess
from hanet.edge.sources import push
from hanet.edge.web import intake

TOKEN = "0123456789abcdef"


def monitor_of(bundle, source, out, **options):
    return Monitor(bundle, source, out, open_engine=lambda spec, *_: InProcess(spec.open()), **options)


def of_kind(events, kind):
    return [event for event in events if isinstance(event, kind)]


def post(address, content, token=TOKEN):
    request = urllib.request.Request(address, content, {"Authorization": f"Bearer {token}"})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_frames_pushed_from_a_thread_give_what_a_scan_gives(float_bundle, study, tmp_path, monkeypatch):
    monkeypatch.setattr(push, "_WAITING", 2)
    frames, source = list(study), PushSource()
    scanned = hanet_events(
        "scan", float_bundle.path, write_images(tmp_path / "frames", frames), "--out", tmp_path / "a"
    )

    def acquire():
        buffer = np.empty_like(frames[0])
        for number, frame in enumerate(frames):
            buffer[:] = frame
            source.push(buffer, time_s=1 + number / 2, name=f"own-{number}")
        source.close()

    with Monitor(float_bundle, source, tmp_path / "b", realtime=False) as monitor:
        threading.Thread(target=acquire).start()
        events = list(monitor.events())
    expected = [(f"own-{e['index']}", 1 + e["time_s"], e["score"]) for e in scanned if e["type"] == "frame"]
    assert [(e.name, e.time_s, e.score) for e in of_kind(events, FrameEvent)] == expected
    found = [(e["first_index"], e["last_index"], e["peak_index"]) for e in scanned if e["type"] == "finding"]
    assert [(e.first_index, e.last_index, e.peak_index) for e in of_kind(events, FindingEvent)] == found != []
    assert (events[-1].complete, events[-1].ended, list(Study(tmp_path / "b").events())) == (True, "end", events)


def test_in_real_time_a_push_never_waits_and_each_frame_gets_one_status(float_bundle, tmp_path):
    source, held, engine = PushSource(), threading.Event(), choose_engine(float_bundle).open()
    infer, frames = engine.infer, some_frames(8)
    engine.infer = lambda batch: held.wait() and infer(batch)
    with Monitor(float_bundle, source, tmp_path / "s", realtime=True, open_engine=lambda *_: InProcess(engine)) as run:
        next(events := run.events())
        for number in range(500):
            source.push(frames[number % 8], name=str(number))
        run.stop()
        held.set()
        *events, summary = events
    seen = of_kind(events, FrameEvent)
    assert [event.name for event in seen] == list(map(str, range(500)))
    assert (seen[-1].status, summary.ended, summary.complete) == ("scored", "stopped", False)
    assert summary.counts["dropped"] == 500 - summary.counts["scored"] > 400
    with pytest.raises(HanetError, match="takes no more frames"):
        source.push(frames[0])


def test_frames_that_nobody_reads_yet_give_way_and_keep_their_places(float_bundle, tmp_path, monkeypatch):
    frames, source = some_frames(5), PushSource()
    monkeypatch.setattr(push, "_WAITING_BYTES", 2 * frames[0].size - 1)
    for frame in frames:
        source.push(frame)
    source.close()
    events = of_kind(monitor_of(float_bundle, source, tmp_path / "study", realtime=False).events(), FrameEvent)
    assert [(e.status, e.time_s) for e in events] == [
        ("dropped", 0),
        ("dropped", 0.5),
        ("dropped", 1),
        ("scored", 1.5),
        ("scored", 2),
    ]


@pytest.mark.parametrize(("later_s", "own_clock"), [(40, True), (0, False)])
def test_a_pause_in_the_callers_times_is_a_gap_and_a_resumed_run_goes_forwards(
    later_s, own_clock, float_bundle, tmp_path
):
    def run(*times, **options):
        source = PushSource()
        for frame, time_s in zip(some_frames(len(times)), times, strict=True):
            source.push(frame, time_s)
        source.close()
        return list(monitor_of(float_bundle, source, tmp_path / "study", realtime=False, **options).events())

    events = run(0, 0.5, 30)
    assert [(e.kind, e.state, e.time_s) for e in of_kind(events, FaultEvent)] == [
        ("silent", "began", 0.5),
        ("silent", "ended", 30),
    ]
    (frame,) = of_kind(run(later_s, resume=True), FrameEvent)
    assert (frame.index, frame.time_s >= 30, frame.time_s == later_s) == (3, True, own_clock)


@pytest.mark.parametrize(
    ("frame", "facts", "message"),
    [
        (np.zeros((9, 9)), {}, "uint8 RGB"),
        (None, {"time_s": 1.7e9}, "seconds since the examination began"),
        (None, {"time_s": float("nan")}, "seconds since the examination began"),
        (None, {"time_s": 1}, "times cannot go back"),
        (None, {"name": "x" * 1001}, "past the limit"),
    ],
)
def test_a_wrong_push_is_refused_and_the_next_is_taken(frame, facts, message):
    source, good = PushSource(), np.zeros((9, 9, 3), np.uint8)
    source.push(good, 2)
    with pytest.raises(HanetError, match=message):
        source.push(good if frame is None else frame, **facts)
    source.push(good, 2)
    source.close()
    assert len(list(source.captures())) == 2


def test_posted_frames_are_answered_with_their_events(float_bundle, launch, tmp_path):
    frames = some_frames(2)
    scanned = hanet_events(
        "scan", float_bundle.path, write_images(tmp_path / "frames", frames), "--out", tmp_path / "a"
    )
    scores = [event["score"] for event in scanned if event["type"] == "frame"]
    run = launch("stream", float_bundle.path, "push:", "--serve", "--port=0", "--token", TOKEN, "--out", tmp_path / "b")
    address, raw = f"{run.url()}frames", f"?width={frames.shape[2]}&height={frames.shape[1]}"
    answers = [
        post(f"{address}?name=%3Cb%3E.png&time_s=0.25", (tmp_path / "frames" / "0.png").read_bytes()),
        post(f"{address}{raw}&time_s=0.75", frames[1].tobytes()),
        post(f"{address}{raw}", frames[1].tobytes()[1:]),
        post(address, frames[1].tobytes()),
    ]
    assert [(status, event["index"], event["score"]) for status, event in answers] == [
        (200, index, score) for index, score in enumerate([*scores, None, None])
    ]
    assert [(event["name"], event["time_s"]) for _, event in answers[:2]] == [("<b>.png", 0.25), (None, 0.75)]
    assert "give its width and height" in answers[3][1]["reason"]
    refused = [
        post(address, b"", "another-token-000"),
        post(f"{address}?time_s=soon", b""),
        post(f"{address}?time=9", b""),
        post(f"{address}?width=9", b""),
        post(f"{address}?time_s=0", b""),
    ]
    assert [status for status, _ in refused] == [401, 400, 400, 400, 409]
    status, said = post(address, bytes(intake.MAX_BYTES + 1))
    assert (status, json.loads(said)["index"], json.loads(said)["reason"]) == (
        413,
        4,
        "the frame is past the limit of 32 MB",
    )
    run.process.terminate()
    summary = run.until(type="summary")
    assert (summary["counts"]["unreadable"], summary["ended"], run.process.wait()) == (3, "stopped", 3)


def test_each_bed_takes_its_own_frames_while_its_examination_is_under_way(float_bundle, launch, keys, tmp_path):
    if not shutil.which("curl"):
        pytest.skip("curl is not on the PATH")
    beds = "".join(
        f'[[beds]]\nname = "{name}"\nsource = "push:"\nstart = {on}\n' for name, on in (("a", "true"), ("b", "false"))
    )
    (tmp_path / "ward.toml").write_text(f'bundle = "{float_bundle.path}"\nstudies = "studies"\n{beds}')
    tls = "--cert", keys / "other.crt", "--key", keys / "other.key"
    address = (run := launch("ward", tmp_path / "ward.toml", "--port=0", "--token", TOKEN, *tls)).url()
    run.until(type="start")
    Image.fromarray(some_frames(1)[0]).save(picture := io.BytesIO(), "PNG")

    def curl(bed):
        options = (
            "--noproxy",
            "*",
            "--cacert",
            keys / "other.crt",
            "-H",
            f"Authorization: Bearer {TOKEN}",
            "--data-binary",
            "@-",
        )
        return subprocess.check_output(
            ["curl", "-s", *options, f"{address}beds/{bed}/frames?name=x"], input=picture.getvalue()
        )

    assert b"needs an examination under way" in curl("b")
    assert json.loads(curl("a")) | {"bed": "a"} == run.until(type="frame", status="scored", name="x")


def test_frames_cannot_be_pushed_to_a_command_with_no_server(float_bundle, tmp_path):
    for name in ("scan", "stream"):
        assert "with --serve" in hanet(name, float_bundle.path, "push:", "--out", tmp_path / "study", status=2).stderr
