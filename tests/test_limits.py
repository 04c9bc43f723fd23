"""Input past a stated limit is refused under caps on memory and processor time that reading it would break."""

import io
import resource
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest
from media import write_clip, write_dicom
from PIL import Image

CAPS = {resource.RLIMIT_DATA: 600 << 20, resource.RLIMIT_CPU: 10}
PICTURE = np.zeros((64, 64, 3), np.uint8)


def capped(*arguments):
    def cap():
        for kind, most in CAPS.items():
            resource.setrlimit(kind, (most, most))

    command = [sys.executable, "-m", "hanet.cli", *map(str, arguments)]
    # Each thread of a numerical library reserves memory of its own, and their number follows the machine's cores.
    environment = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, preexec_fn=cap, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 2, done.stderr
    return done.stderr


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def many_rows(path):
    path.write_text("file,label\n" + "a.jpg,ulcer\n" * 2_000_001)


def zip_bomb(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book,
        book.open("xl/sharedStrings.xml", "w") as part,
    ):
        for _ in range(513):
            part.write(bytes(1 << 20))


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.csv", many_rows, "2,000,000 rows"),
        ("b.csv", lambda path: sparse(path, 4 << 30), "256 MB"),
        ("a.xlsx", zip_bomb, "512 MB"),
    ],
)
def test_a_label_file(name, write, message, tmp_path):
    write(tmp_path / name)
    assert f"past the limit of {message}" in capped("data", tmp_path / name)


def test_a_manifest(tmp_path):
    sparse(tmp_path / "manifest.json", 4 << 30)
    assert "past the limit of 64 MB" in capped("build", tmp_path)
    (tmp_path / "manifest.json").write_text("[" * 1_000_000)
    assert "is not valid" in capped("build", tmp_path)


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_the_pixels_of_an_image(side, bundle, tmp_path):
    Image.fromarray(PICTURE).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + file.getvalue()[24:29]
    for kind in ("normal", "ulcer"):
        (tmp_path / "set" / kind).mkdir(parents=True)
        content = file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]
        (tmp_path / "set" / kind / "a.png").write_bytes(content + kind.encode())
    assert "past the limit of 8192 x 8192" in capped("tune", bundle.path, tmp_path / "set")


def test_the_pixels_of_a_video_or_a_dicom_object(bundle, tmp_path):
    video = write_clip(tmp_path / "a.avi", [PICTURE] * 2, "mjpeg")
    content = video.read_bytes().replace(struct.pack("<II", 64, 64), struct.pack("<II", 15_000, 15_000))
    video.write_bytes(
        content.replace(b"\x08\x00\x40\x00\x40\x03", b"\x08" + struct.pack(">HH", 15_000, 15_000) + b"\x03")
    )
    for source in (video, write_dicom(tmp_path / "a.dcm", PICTURE, Rows=60_000, Columns=60_000)):
        assert "past the limit of 8192 x 8192" in capped("scan", bundle.path, source, "--out", tmp_path / "study")
