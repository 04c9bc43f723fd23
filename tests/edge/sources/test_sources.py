import functools
import http.server
import itertools
import socket
import threading
from fractions import Fraction
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from tools import FakeClock, hanet, hanet_events, some_frames, write_images

from hanet.edge import HanetError, Reading, Source, prepare
from hanet.edge.bundle.model import Preprocessing
from hanet.edge.imaging.frames import blank_reason, disc, encode_jpeg, lit_pixels, small_copy
from hanet.edge.pipeline.feed import arrivals
from hanet.edge.sources import SourceLostError, redact

VIEW = Preprocessing(size=96, mask_diameter=84)


def write_video(path, images, rate=2, ticks=None, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", rate=rate, options={"bf": "0"})
        stream.height, stream.width = images[0].shape[:2]
        for tick, image in zip(ticks or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def times(source, **reading):
    return [arrival.time_s for arrival in arrivals(source, Reading(**reading), VIEW)]


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "log_message", lambda *arguments: None)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_prepare_takes_the_centre_square_bilinear_up_and_by_area_down():
    image = np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8)
    assert np.array_equal(prepare(image, 60), image[:, 20:80])
    assert np.abs(prepare(image, 20) - image[:, 20:80].reshape(20, 3, 20, 3, 3).mean((1, 3))).max() <= 0.51
    assert np.array_equal(prepare(image, 90), cv2.resize(image[:, 20:80], (90, 90), interpolation=cv2.INTER_LINEAR))


def blank_frames():
    for level in (0, 128, 255):
        yield np.full((480, 480, 3), level, np.uint8)
    yield np.random.default_rng(0).normal(128, 3, (480, 480, 3)).astype(np.uint8)
    yield np.full((480, 480, 3), 128, np.uint8) * disc(480, 480, 470)[..., None]
    yield cv2.putText(np.full((480, 480, 3), (0, 0, 200), np.uint8), "NO SIGNAL", (150, 250), 0, 1, (255,) * 3, 2)


@pytest.mark.parametrize("share", [0, 7 / 8])
def test_blank_frames_are_told_from_real_ones(share):
    assert all(blank_reason(small_copy(frame), share) for frame in blank_frames())
    assert not any(blank_reason(small_copy(frame // dim), share) for frame in some_frames(8) for dim in (1, 3))


def test_the_unexamined_share_counts_the_mask_and_the_sides():
    lit, unexamined = lit_pixels(np.full((480, 640, 3), 100, np.uint8), 7 / 8)
    assert unexamined / lit == pytest.approx(1 - np.pi * 210**2 / (480 * 640), abs=0.01)


def test_a_folder_is_read_in_natural_order_and_nothing_is_left_out_silently(tmp_path):
    picture = encode_jpeg(some_frames(1)[0])
    for name in ("f10.JPG", "f2.jpeg", "F1.jpg", "._f2.jpeg", "notes.txt"):
        (tmp_path / name).write_bytes(picture)
    (tmp_path / "f3.jpg").write_bytes(picture[: len(picture) // 2])
    source = Source(tmp_path)
    found = [(capture.name, capture.image is not None) for capture in source.captures()]
    assert found == [("F1.jpg", True), ("f2.jpeg", True), ("f3.jpg", False), ("f10.JPG", True)]
    assert "1 file of other kinds" in source.warnings(2)[0]


def test_each_frame_of_a_file_is_one_capture_whatever_its_rate(tmp_path):
    source = Source(*[write_video(tmp_path / "a:b.mp4", some_frames(3), rate=25)] * 2)
    assert times(source) == [0, 0.5, 1, 1.5, 2, 2.5]
    assert "plays at 25 frames a second" in source.warnings(2)[0]


def test_timestamps_use_the_files_own_times_across_parts(tmp_path):
    video = write_video(tmp_path / "a.mp4", some_frames(4), rate=10, ticks=[0, 2, 4, 15])
    assert times(Source(video, video), timestamps=True) == [0, 0.2, 0.4, 1.5, 2, 2.2, 2.4, 3.5]


def test_sample_takes_one_frame_a_period(tmp_path):
    assert times(Source(write_video(tmp_path / "a.mp4", some_frames(16), rate=10)), sample=True) == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_truncated_video_never_passes_for_a_whole_one(name, options, tmp_path):
    video = write_video(tmp_path / name, some_frames(40), **options)
    assert len(times(Source(video))) == 40
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    with pytest.raises(SourceLostError, match=r"truncated|lost"):
        times(Source(video))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.mp4", b"", "a.mp4"),
        ("a.mp4", b"not a video" * 99, "not a video"),
        ("a.txt", b"some notes\n" * 999, "not a video"),
        ("gone", None, "does not exist"),
        ("", None, "it is empty"),
    ],
)
def test_a_source_that_is_none_is_refused(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(HanetError, match=message):
        Source(tmp_path / name)


def test_a_camera_is_named_by_its_number():
    with pytest.raises(HanetError, match="/dev/video97 does not exist"):
        Source("97")


def test_images_have_no_timestamps(tmp_path):
    with pytest.raises(HanetError, match="images carry no times"):
        Reading(timestamps=True).check(Source(write_images(tmp_path, some_frames(1))))


def test_a_url_is_read_and_its_password_is_never_stored_or_shown(bundle, served, tmp_path):
    write_video(tmp_path / "a.mp4", some_frames(5), rate=25, movflags="faststart")
    result = hanet("scan", bundle.path, f"http://me:s3cret@{served}/a.mp4?pwd=s3cret", "--out", tmp_path / "study")
    assert "5 scored" in result.stdout
    failed = hanet("scan", bundle.path, f"http://me:s3cret@{served}/gone.mp4", "--out", tmp_path / "other", status=2)
    assert "me:***@" in failed.stderr
    assert "s3cret" not in result.output + failed.output
    assert not any(b"s3cret" in path.read_bytes() for path in (tmp_path / "study").iterdir())
    assert redact("rtsp://me:a@b/c?d@host/x") == "rtsp://me:***@host/x"
    for url in (
        "rtsp://c/user=me&password=s3cret&x=1.sdp",
        "http://s3cret@c/",
        "rtsp://a b:s3cret@c",
        "http://c?p='s3cret",
    ):
        assert "s3cret" not in redact(url)


def test_time_goes_on_when_a_files_own_clock_is_set_back(tmp_path):
    part = write_video(tmp_path / "part.ts", some_frames(20), rate=10).read_bytes()
    (tmp_path / "joined.ts").write_bytes(part * 2)
    captures = list(Source(tmp_path / "joined.ts").captures())
    assert [capture.timestamp for capture in captures] == pytest.approx([index / 10 for index in range(40)])


def test_the_loss_of_a_part_is_marked_where_it_happens(tmp_path):
    whole = write_video(tmp_path / "whole.mkv", some_frames(20))
    (cut := tmp_path / "cut.mkv").write_bytes(whole.read_bytes()[: whole.stat().st_size * 2 // 3])
    captures = []
    with pytest.raises(SourceLostError):
        captures.extend(Source(cut, whole).captures())
    assert ["cut.mkv is truncated" in (capture.reason or "") for capture in captures[-21:]] == [True] + [False] * 20


@pytest.fixture
def live_url(tmp_path):
    """A sender that serves one client, once, as `ffmpeg -listen` does."""
    content = write_video(tmp_path / "live.ts", some_frames(6)).read_bytes()
    listener = socket.create_server(("127.0.0.1", 0))

    def send():
        with listener, listener.accept()[0] as client:
            client.sendall(content)

    url = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    threading.Thread(target=send, daemon=True).start()
    return url


def test_a_live_frame_is_dated_by_its_arrival_however_late_it_is_decoded(live_url, monkeypatch):
    clock, seen = FakeClock(), []
    monkeypatch.setattr("hanet.edge.sources.decoder.time", SimpleNamespace(monotonic=clock.now))
    monkeypatch.setattr("hanet.edge.sources.receiver.time", SimpleNamespace(monotonic=lambda: 100.0))
    frames = arrivals(Source(live_url), Reading(), VIEW, clock)
    for _ in range(3):  # All were sent at once, and each takes 0.7 s to deal with.
        seen.append(clock.time - next(frames).arrived)
        clock.time += 0.7
    assert seen == pytest.approx([0, 0.7, 1.4])


def test_a_live_source_that_stays_lost_can_end_the_run(bundle, live_url, tmp_path):
    command = "scan", bundle.path, live_url, "--out", tmp_path / "study", "--give-up-after", 0
    *events, summary = hanet_events(*command, status=3)
    (fault,) = (event for event in events if event["type"] == "fault")
    assert [event["index"] for event in events if event["type"] == "frame"] == list(range(6))
    assert (fault["kind"], summary["ended"]) == ("source_lost", "source_lost")


def test_a_password_is_hidden_even_when_the_url_is_taken_for_a_path(bundle):
    assert "me:***@" in hanet("prefilter", "fit", bundle.path, "rtsp://me:s3cret@127.0.0.1/x", status=2).stderr


def test_a_live_source_is_not_opened_before_the_run_is_ready(monkeypatch):
    monkeypatch.setattr(av, "open", lambda *arguments, **options: pytest.fail("opened too early"))
    assert Source("rtsp://127.0.0.1/live").live


def test_a_damaged_tiff_is_one_unreadable_frame(tmp_path):
    Image.fromarray(some_frames(1)[0]).save(path := tmp_path / "a.tif")
    path.write_bytes(path.read_bytes()[:72] + b"\2" + path.read_bytes()[73:])
    assert [capture.image for capture in Source(tmp_path).captures()] == [None]


def test_names_that_are_not_utf8_are_recorded(bundle, tmp_path):
    folder = write_images(tmp_path / "caf\udce9", some_frames(1))
    (folder / "0.png").rename(folder / "\udce9.png")
    (folder / "notes.txt").touch()
    events = hanet_events("scan", bundle.path, folder, "--out", tmp_path / "study", "--title", "caf\udce9")
    assert (events[1]["name"], events[-1]["not_recorded"]) == ("?.png", 0)


@pytest.mark.parametrize("pattern", [[True], [True, True, True, False]])
def test_frames_that_are_prepared_on_threads_keep_their_order_up_to_a_damaged_end(pattern, tmp_path):
    path = write_video(tmp_path / "cut.mkv", some_frames(30))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])

    def read(**options):
        frames = []
        with pytest.raises(SourceLostError):
            frames.extend(arrivals(Source(path), Reading(), VIEW, **options))
        return [(each.index, each.frame.tobytes()) for each in frames]

    assert len(plainly := read()) > 10
    assert read(hurry=itertools.cycle(pattern).__next__) == plainly
