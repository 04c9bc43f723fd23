"""One picture or clip, written in the forms that users bring."""

from fractions import Fraction

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

PATIENT = "Synthetic^Patient"
_QUALITY = {"libx264": {"crf": "10"}, "libx265": {"crf": "10", "preset": "ultrafast", "x265-params": "log-level=none"}}


def write_clip(
    path,
    images,
    codec="libx264",
    *,
    rate=25,
    ticks=None,
    pixels=None,
    full=False,
    bt709=False,
    turn=0,
    aspect=1,
    codec_options=None,
    **options,
):
    """A player shows `images`, whatever is stored. `turn` is in quarter turns."""
    full |= codec == "mjpeg"
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            codec, rate=rate, options=_QUALITY.get(codec, {"qmax": "2"}) | (codec_options or {})
        )
        stored = [np.ascontiguousarray(np.rot90(image, -turn)) for image in images]
        stream.height, stream.width = stored[0].shape[0], round(stored[0].shape[1] / aspect)
        stream.pix_fmt = pixels or ("yuvj420p" if codec == "mjpeg" else "yuv420p")
        context = stream.codec_context
        context.sample_aspect_ratio = Fraction(aspect)
        context.color_range, context.colorspace = 2 if full else 1, 1 if bt709 else 5
        if turn:
            stream.set_display_rotation(90 * turn)
        for tick, image in zip(ticks or range(len(images)), stored, strict=True):
            frame = av.VideoFrame.from_ndarray(
                cv2.resize(image, (stream.width, stream.height), interpolation=cv2.INTER_AREA), format="rgb24"
            )
            frame = frame.reformat(
                format=stream.pix_fmt,
                dst_colorspace=Colorspace.ITU709 if bt709 else Colorspace.ITU601,
                src_color_range=ColorRange.JPEG,
                dst_color_range=ColorRange.JPEG if full else ColorRange.MPEG,
            )
            frame.pts, frame.time_base = tick, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_dicom(path, pixels, kind="RGB", *, syntax=uid.ExplicitVRLittleEndian, fragments=None, bits=8, **tags):
    """`pixels` is frames x height x width, and x 3 for colour. `fragments` are stored in their place."""
    data = Dataset()
    data.file_meta = FileMetaDataset()
    data.SOPClassUID, data.SOPInstanceUID = uid.VideoEndoscopicImageStorage, uid.generate_uid()
    data.PatientName, data.PatientID, data.StudyInstanceUID = PATIENT, PATIENT, "1.2.3"
    data.set_pixel_data(pixels, "RGB" if fragments else kind, bits)
    if fragments:
        data.PhotometricInterpretation, data.PixelData = kind, encapsulate(fragments)
        data["PixelData"].VR, data["PixelData"].is_undefined_length = "OB", True
    if syntax == uid.RLELossless:
        data.compress(syntax)
    data.file_meta.TransferSyntaxUID = syntax
    data.update(tags)
    data.save_as(path, enforce_file_format=True)
    return path
