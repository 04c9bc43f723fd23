import json
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from live import JPEGS, ask, eventually, free_port, server
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from tools import SIZE, FakeClock, InlineWorker, ScriptedEngine, hanet, some_frames, write_images

from hanet.edge import Study
from hanet.edge.inference.sharing import EngineShare, SharedEngine

TOKEN = "0123456789abcdef"


def configured(tmp_path, bundle, **beds):
    lines = [f'bundle = "{bundle}"', 'studies = "studies"']
    for name, options in beds.items():
        lines += ["[[beds]]", f'name = "{name}"', *(f"{key} = {json.dumps(value)}" for key, value in options.items())]
    (tmp_path / "ward.toml").write_text("\n".join(lines))
    return tmp_path / "ward.toml"


def frames(folder):
    return [(event.name, event.score) for event in Study(folder).events() if event.type == "frame"]


def test_beds_share_one_engine_keep_their_own_frames_and_start_and_end_while_it_runs(page, launch, bundle, tmp_path):
    pictures = some_frames(24)
    for number, name in enumerate(("a", "b")):
        write_images(tmp_path / name, pictures[12 * number :][:12])
    (inbox := tmp_path / "inbox").mkdir()
    beds = {name: {"source": name, "watch": True} for name in ("a", "b", "gone")}
    config = configured(tmp_path, bundle.path, **beds, later={"source": "inbox", "watch": True, "start": False})
    page.goto(url := (run := launch("ward", config, "--port", 0)).url())
    expect(page.locator("#bed-gone")).to_contain_text("NOT MONITORING")
    expect(page.locator("#bed-b")).to_contain_text("12 scored, 0 lost")
    expect(page.locator("#headline")).to_contain_text("gone")
    assert len(psutil.Process(run.process.pid).children()) == 1

    page.get_by_label("Title for later").fill("a patient's name")
    page.keyboard.press("Enter")
    run.until(bed="later", type="start")
    (inbox / "first.jpg").write_bytes(JPEGS[0])
    page.get_by_role("link", name="later").click()
    expect(page.locator("#caption")).to_contain_text("first.jpg")
    page.get_by_role("button", name="Ward").click()
    assert (
        ask(f"{url}beds/later/end", {"study": "another"})[0] == ask(f"{url}beds/later/start", {"title": ""})[0] == 409
    )
    page.locator("#bed-later").get_by_role("button", name="End").click()
    page.get_by_role("button", name="End it").click()
    expect(page.locator("#bed-later").get_by_role("button", name="Start")).to_be_enabled()
    assert ask(f"{url}beds/later/start", {"title": "the next"})[0] == 200

    (status, health), metrics = ask(f"{url}healthz"), ask(f"{url}metrics")[1]
    assert (status, json.loads(health)["beds"]["gone"], "patient" in health + metrics) == (503, ["failed"], False)
    assert 'hanet_frames_total{bed="a",status="scored"} 12.0' in metrics
    assert "another ward" in hanet("ward", config, "--port", 0, status=2).stderr
    assert run.end() == 3
    for name in ("a", "b"):
        hanet("scan", bundle.path, tmp_path / name, "--out", tmp_path / f"scan-{name}")
        assert [frames(study) for study in tmp_path.glob(f"studies/{name}/2*")] == [frames(tmp_path / f"scan-{name}")]

    (inbox / "second.jpg").write_bytes(JPEGS[1])
    with Study(next(tmp_path.glob("studies/a/2*"))).marking() as database:
        database.execute("UPDATE last_written SET boot = 'an earlier one'")
    page.goto((again := launch("ward", config, "--port", 0)).url())
    again.until(bed="later", name="second.jpg")
    expect(page.locator("#bed-a")).to_contain_text("not confirmed", ignore_case=True)
    expect(page.locator("#bed-b")).to_contain_text("12 scored")
    again.end(signal.SIGKILL)
    studies = sorted(tmp_path.glob("studies/later/2*"))
    assert [[name for name, _ in frames(study)] for study in studies] == [["first.jpg"], ["second.jpg"]]


@pytest.mark.parametrize(
    ("beds", "cause"),
    [
        ({"a": {"source": "in", "watch": True}, "b": {"source": "in/b", "watch": True}}, "would both read"),
        ({"a": {"source": "0"}, "b": {"source": "/dev/video0"}}, "would both read"),
        ({"a": {"source": "rtsp://u:p@Cam/1"}, "b": {"source": "rtsp://cam:554/1/"}}, "would both read"),
        ({"a": {"source": "x"}, "A": {"source": "y"}}, "two beds called"),
        ({"../a": {"source": "x"}}, "beds.0.name"),
        ({"a": {"source": "x", "fps": 0}}, "the bed a: fps is 0"),
        ({"a": {"source": "x", "wach": True}}, "beds.0.wach"),
        ({}, "beds: Field required"),
    ],
)
def test_a_bad_configuration_is_refused(beds, cause, tmp_path):
    assert cause in hanet("ward", configured(tmp_path, "bundle", **beds), status=2).stderr
    assert not (tmp_path / "studies").exists()


def test_a_bed_that_floods_waits_for_those_that_keep_their_rate():
    order, held = [], threading.Event()

    def log_odds(frame):
        order.append(int(frame[0, 0, 0]))
        assert frame[0, 0, 0] != 9 or held.wait(20)
        return frame[0, 0, 0]

    engine = SharedEngine(lambda: InlineWorker(ScriptedEngine(log_odds)), FakeClock())
    flood, calm, slow = (EngineShare(engine, 0.5, False, threading.Event(), print) for _ in range(3))

    def score(share, value):
        return share.submit([np.full((SIZE, SIZE, 3), value, np.uint8)])().log_odds[0]

    for _ in range(5):
        score(flood, 0)
    with ThreadPoolExecutor(3) as threads:
        answers = []
        for waiting, (share, value) in enumerate(((slow, 9), (flood, 1), (calm, 2))):
            answers.append(threads.submit(score, share, value))
            eventually(lambda waiting=waiting: 9 in order and len(engine._waiting) == waiting)
        held.set()
    engine.close()
    assert (order[5:], [answer.result() for answer in answers]) == ([9, 2, 1], [9, 1, 2])


def test_a_stream_is_served_over_tls_is_monitored_and_feeds_the_watchdog(launch, bundle, camera, keys, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0hanet-test-{free_port()}")
        systemd.settimeout(60)
        environment = {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode(), "WATCHDOG_USEC": "400000"}
        command = "stream", bundle.path, camera.plug_in().url, "--out", tmp_path / "study", "--serve", "--port", 0
        tls = "--cert", keys / "other.crt", "--key", keys / "other.key"
        assert "its own key" in hanet(*command, *tls[:3], keys / "release.key", status=2).stderr
        assert "go together" in hanet(*command, *tls[:2], status=2).stderr
        run = launch(*command, *tls, "--token", TOKEN, "--title", "a name", environment=environment)
        url, trusting = run.url(), {"context": ssl.create_default_context(cafile=keys / "other.crt")}
        run.scored()
        assert [systemd.recv(99), systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]
    assert (url[:6], ask(url, **trusting)[0], ask(f"{url}healthz", **trusting)[0]) == ("https:", 401, 200)
    metrics = ask(f"{url}metrics", **trusting)[1]
    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    assert [s.value > 0 for s in samples if (s.name, s.labels) == ("hanet_frames_total", {"status": "scored"})] == [
        True
    ]
    assert not any(secret in metrics for secret in ("a name", "s3cret", "live.mjpg"))
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=metrics.encode(), check=True)
    camera.close()
    run.fault("source_lost")
    status, health = ask(f"{url}healthz", **trusting)
    assert (status, "source_lost" in json.loads(health)["problems"]) == (503, True)


@pytest.mark.skipif(not (shutil.which("mediamtx") and shutil.which("ffmpeg")), reason="it needs MediaMTX and FFmpeg")
def test_a_bed_outlasts_a_restart_of_its_rtsp_server(launch, bundle, video, camera, tmp_path):
    port, others = free_port(), ("rtmp", "hls", "webrtc", "srt")
    settings = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "paths": {"bed": {}}}
    (tmp_path / "server.yml").write_text(json.dumps(settings | dict.fromkeys(others, False)))
    address = f"rtsp://127.0.0.1:{port}/bed"

    @contextmanager
    def serving():
        feed = f"ffmpeg -re -stream_loop -1 -i {video} -c:v libx264 -tune zerolatency -g 2"
        feed += f" -rtsp_transport tcp -f rtsp {address}"
        with (
            server("mediamtx", tmp_path / "server.yml", port=port),
            subprocess.Popen(feed.split(), stderr=subprocess.DEVNULL) as sender,
        ):
            yield
            sender.kill()

    config = configured(
        tmp_path, bundle.path, rtsp={"source": address}, other={"source": camera.plug_in().url, "fps": 10}
    )
    run = launch("ward", config, "--port", 0)
    for _ in range(2):
        with serving():
            for _ in range(4):
                run.until(bed="rtsp", status="scored")
        run.until(bed="rtsp", kind="source_lost", state="began")
    run.end()
    assert not [
        e for e in run.events if e["bed"] == "other" and e["type"] == "fault" and e["kind"] in ("silent", "engine")
    ]
