"""Sources that could be misread without a word: each gives the right frames, or says why it cannot."""

import itertools
import re
import socket
import threading
from contextlib import closing, suppress
from fractions import Fraction

import av
import numpy as np
import pytest
from media import write_clip, write_dicom
from PIL import Image
from pydicom import dcmread, uid
from pydicom.pixels import convert_color_space
from tools import hanet, some_frames

from hanet.edge import HanetError, Source
from hanet.edge.imaging.image_files import read_image
from hanet.edge.pipeline.faults import Faults
from hanet.edge.sources import SourceLostError

CLIP = some_frames(6, 128)


def pictures(source):
    return np.array([capture.image for capture in source.captures()])


def assert_like(got, expected):
    assert got.shape == expected.shape
    assert np.abs(got.astype(int) - expected).mean((1, 2, 3)).max() < 4


def test_uncompressed_dicom_with_subsampled_colour(tmp_path):
    ybr = convert_color_space(CLIP, "RGB", "YBR_FULL")
    data = dcmread(write_dicom(tmp_path / "a.dcm", ybr, "YBR_FULL"))
    left, right = ybr[:, :, ::2], ybr[:, :, 1::2]
    data.PixelData = np.stack([left[..., 0], right[..., 0], left[..., 1], left[..., 2]], -1).tobytes()
    data.PhotometricInterpretation = "YBR_FULL_422"
    data.save_as(tmp_path / "a.dcm")
    assert_like(pictures(Source(tmp_path / "a.dcm")), CLIP)


def test_deflated_dicom(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", CLIP, syntax=uid.DeflatedExplicitVRLittleEndian)
    assert np.array_equal(pictures(Source(path)), CLIP)


@pytest.mark.parametrize(("transfer", "name"), [("smpte2084", "PQ"), ("arib-std-b67", "HLG")])
def test_hdr_video_is_refused_by_name(transfer, name, tmp_path):
    tagged = {"x264-params": f"transfer={transfer}"}
    with pytest.raises(HanetError, match=f"HDR video .{name}"):
        Source(write_clip(tmp_path / "a.mp4", CLIP, codec_options=tagged))


def write_tracks(path, *clips):
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("mpeg4", rate=2, options={"qmax": "2"}, width=128, height=128) for _ in clips]
        for stream, clip in zip(streams, clips, strict=True):
            for image in clip:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
            container.mux(stream.encode())
    return path


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_still_is_not_taken_for_the_recording_and_a_second_track_is_never_left_out_silently(kind, tmp_path):
    assert_like(pictures(Source(write_tracks(tmp_path / f"a.{kind}", CLIP[5:], CLIP))), CLIP)
    path = write_tracks(tmp_path / f"b.{kind}", CLIP[:3], CLIP[3:])
    with pytest.raises(HanetError, match=r"2 video tracks.*--track 0 or --track 1"):
        Source(path)
    assert_like(pictures(chosen := Source(path, track=1)), CLIP[3:])
    assert "only track 1 is examined" in chosen.warnings(2)[0]


def test_the_pixel_aspect_is_followed_when_it_changes(tmp_path):
    parts = [write_clip(tmp_path / "a.ts", CLIP, aspect=aspect).read_bytes() for aspect in (1, 2, 1)]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    shapes = [capture.image.shape for capture in Source(tmp_path / "a.ts").captures() if capture.image is not None]
    assert (set(shapes), len(shapes) >= 16) == ({(128, 128, 3)}, True)


def test_a_transport_stream_whose_clock_wraps_is_whole(tmp_path):
    before_the_wrap = 2**33 * 2 // 90_000 - 3
    path = write_clip(tmp_path / "a.ts", CLIP, rate=2, ticks=range(before_the_wrap, before_the_wrap + 6))
    assert_like(pictures(Source(path)), CLIP)


def test_matroska_with_laced_audio_is_whole(tmp_path):
    """FFmpeg cannot lace, so each of its audio blocks is rewritten as four frames of one size."""
    with av.open(str(path := tmp_path / "a.mkv"), "w", options={"write_crc32": "0"}) as container:
        video = container.add_stream("mpeg4", rate=2, options={"qmax": "2"}, width=128, height=128)
        audio = container.add_stream("pcm_u8", rate=8000, layout="mono")
        for number, image in enumerate(CLIP):
            container.mux(video.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
            packet = av.Packet(b"\3" + b"\x80" * 4000)
            packet.stream, packet.pts, packet.time_base = audio, number, Fraction(1, 2)
            container.mux(packet)
        container.mux(video.encode())
    content = path.read_bytes()
    path.write_bytes(re.sub(rb"[\0\x80](\x03\x80{4000})", lambda block: b"\x84" + block[1], content))
    with av.open(path) as container:
        assert sum(packet.size == 1000 for packet in container.demux(audio=0)) == 24
    assert_like(pictures(Source(path)), CLIP)


class FakeCamera:
    """Stands for FFmpeg's v4l2 container. `script` turns a file's packets into the camera's."""

    def __init__(self, container, script):
        self._container, self._packets = container, iter(script(list(container.demux())[:-1]))
        self.closed = threading.Event()

    def __getattr__(self, name):
        return getattr(self._container, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.closed.set()

    def demux(self):
        for packet in self._packets:
            if packet is None:
                raise BlockingIOError
            yield packet


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    path, real_open, opened = write_clip(tmp_path / "a.nut", CLIP, "mjpeg"), av.open, []

    def plug(script):
        def fake_open(location, *, options, **others):
            opened.append((FakeCamera(real_open(path), script), options))
            return opened[-1][0]

        monkeypatch.setattr(av, "open", fake_open)
        return opened

    return plug


def test_a_cameras_corrupt_frame_is_recorded_as_damage(plug_in):
    def script(packets):
        empty = av.Packet(0)
        empty.stream, empty.pts, empty.time_base = packets[2].stream, packets[2].pts, packets[2].time_base
        return [*packets[:2], empty, *packets[3:]]

    plug_in(script)
    with closing(Source("97", keep_trying=True).captures()) as captures:
        reasons = [capture.reason for capture in itertools.islice(captures, 6)]
    assert reasons == [None, None, "the video is damaged here", None, None, None]


@pytest.mark.parametrize("driver", ["has no frame", "blocks"])
def test_a_camera_that_stops_is_given_up_so_that_it_can_be_reopened(driver, plug_in, monkeypatch):
    monkeypatch.setattr("hanet.edge.sources.video.FAULT_AFTER_S", 0.01)
    released = threading.Event()
    stuck = itertools.repeat(None) if driver == "has no frame" else iter(released.wait, True)
    opened = plug_in(lambda packets: itertools.chain(packets[:2], stuck))
    source = Source("97", keep_trying=True, camera_format="MJPEG", camera_size="640x480", camera_rate=30)
    with pytest.raises(SourceLostError, match="lost after 2 frames: it does not answer"):
        list(source.captures(period=0.001))
    released.set()
    ((camera, options),) = opened
    assert camera.closed.wait(20)
    assert options.items() >= {"input_format": "mjpeg", "video_size": "640x480", "framerate": "30"}.items()


def test_camera_options_are_refused_for_a_file(bundle, video, tmp_path):
    command = "scan", bundle.path, video, "--out", tmp_path / "study", "--camera-size"
    assert "are for a camera" in hanet(*command, "640x480", status=2).stderr
    assert "WIDTHxHEIGHT" in hanet(*command, "640", status=2).stderr


def test_the_last_frames_before_a_silence_on_udp_keep_their_time_and_end_no_fault(tmp_path):
    content = write_clip(tmp_path / "a.ts", [*CLIP] * 5, codec_options={"bf": "0", "g": "1"}).read_bytes()
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    heard = threading.Event()

    def send():  # Until the receiver is listening.
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            while not heard.wait(0.5):
                for start in range(0, len(content), 1316):
                    sender.sendto(content[start : start + 1316], address)

    threading.Thread(target=send, daemon=True).start()
    captures = []
    with suppress(SourceLostError):
        for capture in Source("udp://{}:{}".format(*address)).captures():
            heard.set()
            captures.append(capture)
    assert [capture.overdue for capture in captures[-3:]] == [False, True, True]
    assert captures[-1].waited_s >= 2
    faults = Faults(live=True)
    assert [event.state for event in faults.waited(5) + faults.arrived(0.1, overdue=True)] == ["began"]


@pytest.mark.parametrize("progressive", [False, True])
def test_a_harmless_flaw_in_a_jpeg_does_not_hide_a_missing_part(progressive, tmp_path):
    Image.fromarray(CLIP[0]).save(path := tmp_path / "a.jpg", quality=95, progressive=progressive)
    whole, expected = path.read_bytes(), read_image(path)
    flawed, size = whole.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1), len(whole)
    for content in (flawed, whole[:-2] + bytes(500) + whole[-2:]):
        path.write_bytes(content)
        assert np.array_equal(read_image(path), expected)
    for content in (
        flawed[: size * 3 // 5] + b"\xff\xd9",
        flawed[: size * 3 // 5] + bytes(size),
        whole[: size // 2] + bytes(size // 4) + whole[size * 3 // 4 :],
    ):
        path.write_bytes(content)
        with pytest.raises(HanetError, match="truncated"):
            read_image(path)


@pytest.mark.parametrize("kind", ["bmp", "ppm"])
def test_a_watched_file_that_got_its_size_before_its_pixels_is_not_scored(kind, tmp_path, monkeypatch):
    for name in ("_RAW_SETTLE_S", "ABANDONED_S"):
        monkeypatch.setattr(f"hanet.edge.sources.watch.{name}", 0.1)
    Image.fromarray(CLIP[0]).save(tmp_path / f"1.{kind}")
    whole = (tmp_path / f"1.{kind}").read_bytes()
    (tmp_path / f"2.{kind}").write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with closing(Source(tmp_path, watch=True).captures()) as captures:
        reasons = [capture.reason for capture in itertools.islice(captures, 2)]
    assert reasons == [None, f"2.{kind} is black, or only half written"]
