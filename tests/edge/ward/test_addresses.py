import socket

import pytest

from hanet.edge import HanetError
from hanet.edge.ward.config import read_config

NAMES = {"localhost": "127.0.0.1", "recorder": "10.0.0.5", "recorder.ward": "10.0.0.5", "second": "10.0.0.6"}


@pytest.fixture
def read(tmp_path, monkeypatch):
    def resolve(host, port):
        if host.startswith("unknown"):
            raise socket.gaierror
        return [(0, 0, 0, "", (NAMES.get(host, host), 0))]

    def config(*sources):
        beds = "".join(f'[[beds]]\nname = "b{n}"\nsource = "{source}"\n' for n, source in enumerate(sources))
        (tmp_path / "ward.toml").write_text(f'bundle = "b"\nstudies = "s"\n{beds}')
        return read_config(tmp_path / "ward.toml")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return config


@pytest.mark.parametrize(
    "pair",
    [
        "udp://127.0.0.1:5000 udp://localhost:5000",
        "udp://@:5000 udp://10.0.0.9:5000?fifo_size=9",
        "udp://0.0.0.0:5000 udp://239.0.0.1:5000",
        "udp://239.0.0.1:5000 rtp://239.0.0.1:5000",
        "udp://recorder:1?localport=5000 udp://second:5000",
        "rtp://localhost:5000 udp://localhost:5001",
        "tcp://0.0.0.0:5000?listen tcp://localhost:5000?listen=1",
        "srt://0.0.0.0:5000?mode=listener udp://localhost:5000",
        "tcp://recorder:5000 tcp://10.0.0.5:5000?timeout=9",
        "rtsp://recorder/live rtsp://u:p@Recorder.ward:554/live/",
        "http://localhost:81/live http://[::1]:81/live",
        "rtsp://localhost/live rtsp://127.0.1.1/live",
        "rtsp://unknown/live rtsp://unknown/live",
    ],
)
def test_two_beds_cannot_share_a_stream_under_two_names(pair, read):
    with pytest.raises(HanetError, match="would both read"):
        read(*pair.split())


@pytest.mark.parametrize(
    "pair",
    [
        "udp://localhost:5000 udp://localhost:5001",
        "udp://239.0.0.1:5000 udp://239.0.0.2:5000",
        "udp://localhost:5000 tcp://localhost:5000?listen",
        "rtsp://recorder/1 rtsp://recorder/2",
        "http://recorder/live?bed=1 http://recorder/live?bed=2",
        "srt://recorder:9?streamid=1 srt://recorder:9?streamid=2",
        "rtsp://recorder/live rtsp://second/live",
        "rtsp://unknown1/live rtsp://unknown2/live",
        "rtsp://recorder/live frames",
    ],
)
def test_two_streams_are_not_taken_for_one(pair, read):
    assert len(read(*pair.split()).beds) == 2


def test_a_bad_port_names_its_bed_and_not_its_password(read):
    with pytest.raises(HanetError, match=r"the bed b0: .* no valid host and port") as refusal:
        read("rtsp://u:secret@recorder:99999/live")
    assert "secret" not in str(refusal.value)
