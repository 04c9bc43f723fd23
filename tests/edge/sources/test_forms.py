"""Every form of one picture or clip gives the same frames and, within the codec's loss, the same scores."""

import io
import shutil
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from media import PATIENT, write_clip, write_dicom
from PIL import Image, ImageOps
from pydicom import uid
from pydicom.pixels import convert_color_space
from tools import hanet, hanet_events, hanet_without, snapshot

from hanet.edge import Bundle, FrameScorer, HanetError, Reading, Source
from hanet.edge.bundle.model import Preprocessing
from hanet.edge.imaging.frames import encode_jpeg
from hanet.edge.imaging.image_files import read_image
from hanet.edge.pipeline.feed import arrivals
from hanet.edge.sources import SourceLostError
from hanet.evaluation.synthetic import SyntheticStudy

CLIP = np.stack(
    [np.pad(f, ((0, 0), (32, 32), (0, 0)), "edge") for f in SyntheticStudy(21, 12, size=128, ulcer_every=12)]
)
PICTURE = CLIP[6]
GREY = np.asarray(Image.fromarray(PICTURE).convert("L"))
PALETTE = Image.fromarray(PICTURE).quantize(256)


@pytest.fixture(scope="module")
def same(exported, tmp_path_factory):
    """Asserts that pictures are the expected ones, within `loss` levels on average."""
    scorer = FrameScorer(Bundle(shutil.copytree(exported.path, tmp_path_factory.mktemp("forms") / "bundle")))

    def check(got, expected, loss=0.0):
        got, expected = np.array(got), np.array(expected)
        expected = np.stack([expected] * 3, -1) if expected.ndim == 3 else expected
        assert got.shape == expected.shape
        assert np.abs(got.astype(int) - expected).mean((1, 2)).max() <= loss
        scores = [[scorer.score(picture).score for picture in side] for side in (got, expected)]
        assert scores[0] == pytest.approx(scores[1], abs=0.1 if loss else 0)

    return check


def pictures(*paths):
    return [capture.image for capture in Source(*paths).captures()]


def saved(picture, **options):
    return lambda path: (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(
        path, **options
    )


def deep(picture):
    return lambda path: path.write_bytes(cv2.imencode(path.suffix, picture.astype(np.uint16) * 257)[1])


OPAQUE = np.dstack([PICTURE, np.full(GREY.shape, 255, np.uint8)])
INSIDE = (np.arange(192) > 40)[None, :, None]
IMAGES = {
    "a.jpg": (saved(PICTURE, quality=95), PICTURE, 2),
    "progressive.JPEG": (saved(PICTURE, quality=95, progressive=True), PICTURE, 2),
    "cmyk.jpg": (saved(Image.fromarray(PICTURE).convert("CMYK"), quality=95), PICTURE, 2),
    "grey.jpg": (saved(GREY, quality=95), GREY, 2),
    "lossy.webp": (saved(PICTURE, quality=95), PICTURE, 2),
    "png under another name.jpg": (saved(PICTURE, format="PNG"), PICTURE, 0),
    **{name: (saved(PICTURE, lossless=True), PICTURE, 0) for name in ("é ü 腸.PNG", "a.Bmp", "a.TIF", "a.WebP")},
    "lzw.tiff": (saved(PICTURE, compression="tiff_lzw"), PICTURE, 0),
    **{f"grey.{kind}": (saved(GREY), GREY, 0) for kind in ("png", "bmp", "tif")},
    **{f"palette.{kind}": (saved(PALETTE), np.asarray(PALETTE.convert("RGB")), 0) for kind in ("png", "bmp", "tif")},
    **{f"alpha.{kind}": (saved(OPAQUE, lossless=True), PICTURE, 0) for kind in ("png", "tif", "webp")},
    "transparent.png": (saved(np.where(INSIDE, OPAQUE, np.uint8([255, 255, 255, 0]))), PICTURE * INSIDE, 0),
    **{f"deep.{kind}": (deep(PICTURE[..., ::-1]), PICTURE, 0) for kind in ("png", "tif")},
    **{f"deep grey.{kind}": (deep(GREY), GREY, 0) for kind in ("png", "tif")},
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image(name, same, tmp_path):
    write, expected, loss = IMAGES[name]
    (folder := tmp_path / "Épreuve").mkdir()
    write(folder / name)
    same(pictures(folder), [expected], loss)


@pytest.mark.parametrize("kind", ["jpg", "png", "tif", "webp"])
def test_exif_rotation(kind, same, tmp_path):
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        (tagged := Image.fromarray(PICTURE)).getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
        stored = Image.fromarray(np.asarray(ImageOps.exif_transpose(tagged)))
        stored.save(
            path := tmp_path / f"a.{kind}", exif=exif, lossless=True, **{"quality": 95} if kind == "jpg" else {}
        )
        same(pictures(path), [PICTURE], 2 * (kind == "jpg"))


def test_system_files_are_ignored_without_a_word(tmp_path):
    for name in ("2.jpg", "10.jpg", "Thumbs.db", "desktop.ini", ".DS_Store", "__MACOSX/1.jpg", "@eaDir/2.jpg/T.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encode_jpeg(PICTURE))
    assert ([capture.name for capture in Source(tmp_path).captures()], Source(tmp_path).warnings(2)) == (
        ["2.jpg", "10.jpg"],
        [],
    )


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("tail", [b"", b"\xff\xd9", bytes(9000)], ids=["cut", "cut and closed", "padded"])
def test_a_truncated_jpeg_is_unreadable(tail, progressive, tmp_path):
    Image.fromarray(PICTURE).save(path := tmp_path / "a.jpg", quality=95, progressive=progressive)
    whole = path.read_bytes()
    path.write_bytes(whole + tail)
    assert np.array_equal(read_image(path), Image.open(io.BytesIO(whole)))
    path.write_bytes(whole[: len(whole) * 3 // 5] + tail)
    with pytest.raises(HanetError, match="truncated"):
        read_image(path)


def test_what_is_ambiguous_is_refused_with_its_cause(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "several.tif", save_all=True, append_images=[Image.fromarray(CLIP[0])])
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "floating.tif")
    cv2.imwrite(str(tmp_path / "12.png"), PICTURE.astype(np.uint16) * 16)
    for path in tmp_path.iterdir():
        with pytest.raises(HanetError, match=f"read: .*{path.stem}"):
            read_image(path)


VARYING = [0, 2, 4, 6, 8, 20, 32, 44, 46, 48, 50, 52]
VIDEOS = {
    **{
        f"{codec}.{kind}": {"codec": codec}
        for kind in ("mp4", "MKV")
        for codec in ("libx264", "libx265", "mjpeg", "mpeg4")
    },
    **{f"{codec}.avi": {"codec": codec} for codec in ("libx264", "mjpeg", "mpeg4")},
    "1.mpg": {"codec": "mpeg1video"},
    "2.mpeg": {"codec": "mpeg2video"},
    "é.wmv": {"codec": "wmv2"},
    "a.ts": {},
    "ten bits.mp4": {"codec": "libx265", "pixels": "yuv420p10le"},
    **{f"varying.{kind}": {"ticks": VARYING, "codec_options": {"bf": "0"}} for kind in ("mp4", "mkv", "avi")},
    **{f"turned {turn}.mp4": {"turn": turn} for turn in (1, 2, 3)},
    "wide pixels.mp4": {"aspect": Fraction(4, 3)},
    "wide pixels, turned.mp4": {"aspect": Fraction(4, 3), "turn": 1},
    "wide pixels.avi": {"aspect": Fraction(4, 3), "codec": "mpeg4"},
    **{f"{full=} {bt709=}.mp4": {"full": full, "bt709": bt709} for full in (False, True) for bt709 in (False, True)},
    "full 709 h265.mkv": {"codec": "libx265", "full": True, "bt709": True},
}


@pytest.mark.parametrize("name", VIDEOS)
def test_a_video(name, same, tmp_path):
    path = write_clip(tmp_path / name, CLIP, **VIDEOS[name])
    same(pictures(path), CLIP, 3)
    if "varying" in name:
        times = [arrival.time_s for arrival in arrivals(Source(path), Reading(timestamps=True), Preprocessing())]
        assert times == pytest.approx([tick / 25 for tick in VARYING])


def test_the_colour_forms_are_really_stored_differently(tmp_path):
    """Or the test above could pass with the tags ignored in writing as well as in reading."""
    red = np.full((2, 64, 64, 3), (255, 0, 0), np.uint8)
    for full, bt709, luma in ((False, False, 81), (False, True, 63), (True, False, 76), (True, True, 54)):
        with av.open(write_clip(tmp_path / "a.mp4", red, full=full, bt709=bt709)) as container:
            assert bytes(next(container.decode()).planes[0])[0] == pytest.approx(luma, abs=1)
        assert pictures(tmp_path / "a.mp4")[0][0, 0] == pytest.approx([255, 0, 0], abs=4)


def outcome(path):
    """The captures, and the complaint at the end if there is one."""
    captures = []
    try:
        for capture in Source(path).captures():
            captures.append(capture)
    except SourceLostError as error:
        return captures, str(error)
    return captures, None


HARMED = {
    "a.mp4": {"movflags": "faststart"},
    "h265.mp4": {"codec": "libx265", "movflags": "faststart"},
    "a.mkv": {},
    "a.avi": {"codec": "mpeg4"},
    "mjpeg.avi": {"codec": "mjpeg"},
    "a.mpg": {"codec": "mpeg2video"},
    "a.wmv": {"codec": "wmv2"},
}


@pytest.mark.parametrize("harm", ["cut off", "damaged"])
@pytest.mark.parametrize("name", HARMED)
def test_a_harmed_video_scores_what_it_can_and_says_what_it_lost(name, harm, same, tmp_path):
    path = write_clip(tmp_path / name, clip := np.concatenate([CLIP] * 5), **HARMED[name], codec_options={"g": "12"})
    whole, at = path.read_bytes(), path.stat().st_size * 3 // 5
    path.write_bytes(whole[:at] + (b"" if harm == "cut off" else bytes(3000) + whole[at + 3000 :]))
    captures, complaint = outcome(path)
    same([capture.image for capture in captures[:20]], clip[:20], 3)
    assert complaint or any(capture.image is None for capture in captures)
    if harm == "damaged":
        same([capture.image for capture in captures if capture.image is not None][-1:], clip[-1:], 3)


def test_frames_that_build_on_a_damaged_one_are_scored_under_a_fault(bundle, tmp_path):
    path = write_clip(
        tmp_path / "a.mp4", np.concatenate([CLIP] * 2), codec_options={"g": "12", "bf": "0", "sc_threshold": "0"}
    )
    with av.open(path) as container, path.open("r+b") as file:
        file.seek([packet.pos for packet in container.demux()][5])
        file.write(b"\xff" * 8)
    events = hanet_events("scan", bundle.path, path, "--out", tmp_path / "study", status=3)
    assert [event["index"] for event in events if event.get("status") == "unreadable"] == [5]
    assert [(e["kind"], e["state"], e["time_s"]) for e in events if e["type"] == "fault"] == [
        ("damaged", "began", 3),
        ("damaged", "ended", 6),
    ]
    assert events[-1]["frames"] == 24


def dicom_video(codec, kind, syntax):
    def write(path):
        stream = write_clip(path.with_suffix(kind), CLIP, codec).read_bytes()
        return write_dicom(path, CLIP, "YBR_PARTIAL_420", syntax=syntax, fragments=[stream[:1000], stream[1000:]])

    return write, CLIP, 3


def dicom_palette(bits, stored, form=""):
    """`stored` turns one colour's levels, from 0 to 255, into the numbers in the file."""
    tags = {}
    for colour, levels in zip(("Red", "Green", "Blue"), np.reshape(PALETTE.getpalette(), (-1, 3)).T, strict=True):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, bits]
        tags[f"{form}{colour}PaletteColorLookupTableData"] = stored(levels).tobytes()
    return lambda path: write_dicom(path, np.asarray(PALETTE), "PALETTE COLOR", **tags), [PALETTE.convert("RGB")], 0


DICOMS = {
    "single": (lambda path: write_dicom(path, PICTURE), [PICTURE], 0),
    "multi-frame": (lambda path: write_dicom(path, CLIP, syntax=uid.ImplicitVRLittleEndian), CLIP, 0),
    "rle": (lambda path: write_dicom(path, CLIP[:2], syntax=uid.RLELossless), CLIP[:2], 0),
    "ybr": (lambda path: write_dicom(path, convert_color_space(CLIP, "RGB", "YBR_FULL"), "YBR_FULL"), CLIP, 1),
    "12 bits": (lambda path: write_dicom(path, GREY.astype(np.uint16) * 16, "MONOCHROME2", bits=12), [GREY], 0),
    "inverted": (lambda path: write_dicom(path, 255 - GREY, "MONOCHROME1"), [GREY], 0),
    "palette": dicom_palette(16, lambda levels: (levels * 257).astype("<u2")),
    "8-bit palette": dicom_palette(8, lambda levels: levels.astype("u1")),
    "palette in the low bytes": dicom_palette(8, lambda levels: levels.astype("<u2")),
    "palette in the high bytes": dicom_palette(8, lambda levels: (levels << 8).astype("<u2")),
    "8-bit palette that claims 16": dicom_palette(16, lambda levels: levels.astype("<u2")),
    "segmented palette": dicom_palette(16, lambda levels: np.array([0, 256, *levels << 8], "<u2"), "Segmented"),
    "jpeg": (
        lambda path: write_dicom(
            path, CLIP, "YBR_FULL_422", syntax=uid.JPEGBaseline8Bit, fragments=[encode_jpeg(f, 95) for f in CLIP]
        ),
        CLIP,
        2,
    ),
    "h264": dicom_video("libx264", ".mp4", uid.MPEG4HP41),
    "h265": dicom_video("libx265", ".ts", uid.HEVCMP51),
    "mpeg2": dicom_video("mpeg2video", ".mpg", uid.MPEG2MPML),
}


@pytest.mark.parametrize("name", DICOMS)
def test_a_dicom_object(name, same, tmp_path):
    write, expected, loss = DICOMS[name]
    same(pictures(write(tmp_path / "IM0001")), expected, loss)


def test_a_dicom_folder_is_read_by_instance_number_and_no_patient_field_is_copied(bundle, same, tmp_path):
    (folder := tmp_path / "disc").mkdir()
    for number in range(3):
        write_dicom(folder / f"{9 - number}.dcm", CLIP[number], InstanceNumber=number + 1)
    same(pictures(folder), CLIP[:3])
    said = (
        hanet("scan", bundle.path, folder, "--out", tmp_path / "study", "--json").output
        + hanet("report", tmp_path / "study").output
    )
    assert not any(PATIENT.encode() in content for content in (said.encode(), *snapshot(tmp_path / "study").values()))
    assert (
        "hanet-edge[dicom]" in hanet_without(["pydicom"], "scan", bundle.path, folder, "--out", tmp_path / "b").stderr
    )
    write_dicom(folder / "other.dcm", PICTURE, StudyInstanceUID="4.5")
    with pytest.raises(HanetError, match="2 DICOM studies"):
        Source(folder)


def test_a_dicom_object_has_its_own_times_and_says_what_was_cut_off(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", CLIP[:4], FrameTimeVector=[0, 500, 250, 500])
    path.write_bytes(path.read_bytes()[: -PICTURE.size * 3 // 2])
    assert [(c.timestamp, c.image is not None) for c in Source(path).captures()] == [
        (0, True),
        (0.5, True),
        (0.75, False),
        (1.25, False),
    ]
