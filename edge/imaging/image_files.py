"""Image files as they are saved. Each gives the RGB picture that a viewer would show, or the reason why it cannot."""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import HanetError, first_line
from .frames import Image, check_pixels, eight_bits

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")
_ORIENTATION = 0x0112
_LOST_DATA = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes")
_FEW_BYTES = 64
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


def _lost_data(content: bytes, warning: str) -> bool:
    """libjpeg gives its first warning alone, and a harmless one may hide the others. So FFmpeg is asked too."""
    import av

    end = content.rfind(_END_OF_IMAGE)
    if _LOST_DATA.search(warning) or end < content.rfind(_START_OF_SCAN):
        return True
    # Damage can also decode, and finish the picture before its data ends. A camera's padding is all one byte.
    padded = len(set(content[:end][-_FEW_BYTES:])) == 1
    if (left_over := _LEFT_OVER.search(warning)) and int(left_over[1]) > _FEW_BYTES and not padded:
        return True
    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode"}
    try:
        decoder.decode(av.Packet(content))
    except av.FFmpegError as error:
        return isinstance(error, av.InvalidDataError)
    return False


def _jpeg(content: bytes) -> Image | None:
    """Pillow hides libjpeg's warnings, and so fills a JPEG that ends early with grey. None leaves the file to it."""
    import simplejpeg

    try:
        return np.asarray(simplejpeg.decode_jpeg(content, "RGB", strict=True))
    except ValueError as error:
        if _lost_data(content, str(error)):
            raise ValueError(f"it is truncated or damaged ({error})") from error
        return None


def _pixels(picture: Any) -> Image:
    if picture.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose white level is unknown")
    sixteen = picture.mode.startswith("I") or ";16" in str([tile[3] for tile in picture.tile]).replace("BGR;16", "")
    if picture.mode.startswith("I"):
        image = np.dstack([eight_bits(np.asarray(picture), 16)] * 3)
    elif picture.has_transparency_data:  # What is transparent is outside the view, and so black.
        image = np.asarray(picture.convert("RGBA").convert("RGBa"))[..., :3]
    else:
        image = np.asarray(picture.convert("RGB"))
    if sixteen and 0 < image.max() <= 16:
        raise ValueError(
            "it uses at most 12 of its 16 bits, so its white level is unknown: save it with the full range"
        )
    return image


def _upright(image: Image, orientation: int) -> Image:
    from PIL import Image as Pillow
    from PIL import ImageOps

    (picture := Pillow.fromarray(image)).getexif()[_ORIENTATION] = orientation
    return np.array(ImageOps.exif_transpose(picture))


def read_image(path: Path, content: bytes | None = None) -> Image:
    """With `content`, the path only names it."""
    from PIL import Image as Pillow
    from PIL import UnidentifiedImageError

    warnings.filterwarnings("ignore", category=Pillow.DecompressionBombWarning)  # Our own limit is lower.
    try:
        with Pillow.open(path if content is None else io.BytesIO(content), formats=_FORMATS) as picture:
            check_pixels("it", *picture.size)
            if picture.format != "MPO" and getattr(picture, "is_animated", False):
                raise ValueError("it holds several pictures: save each as a file, or all as a video")
            image = _jpeg(content or path.read_bytes()) if picture.format in ("JPEG", "MPO") else None
            image = _pixels(picture) if image is None or picture.mode == "CMYK" else image
            # Asked after decoding, since Pillow turns a TIFF by itself and then forgets its orientation.
            orientation = picture.getexif().get(_ORIENTATION, 1)
            return np.ascontiguousarray(image) if orientation == 1 else _upright(image, orientation)
    except UnidentifiedImageError as error:
        raise HanetError(f"{path.name} is not an image") from error
    except Pillow.DecompressionBombError as error:
        raise HanetError(f"{path.name} cannot be read: it is past the limit of 8192 x 8192 pixels") from error
    except Exception as error:  # Pillow's decoders raise nearly every kind of error on a damaged file.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise HanetError(f"{path.name} cannot be read: {cause}") from error
