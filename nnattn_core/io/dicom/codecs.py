"""A pydicom decoder plugin on imagecodecs, for the JPEG variants that Pillow lacks. It registers on import."""

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

CODEC_NAMES = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg"),
    **dict.fromkeys((uid.JPEGLSLossless, uid.JPEGLSNearLossless), "jpegls"),
    **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000), "jpeg2k"),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "jpeg2k"),
}
DECODER_DEPENDENCIES = dict.fromkeys(CODEC_NAMES, ("imagecodecs",))
END_MARKER = b"\xff\xd9"


def is_available(transfer_syntax: str) -> bool:
    return transfer_syntax in CODEC_NAMES


def decode_frame(encoded: bytes, runner: DecodeRunner) -> bytes:
    codec_name, options = CODEC_NAMES[runner.transfer_syntax], {}
    if END_MARKER not in encoded[-16:]:  # libjpeg would fill the remaining rows with a constant
        raise ValueError("the compressed frame is truncated")
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
        if codec_name == "jpeg":  # equal colour spaces turn off libjpeg's conversion; pydicom converts by the header
            options = {"colorspace": "RGB", "outcolorspace": "RGB"}
    frame = getattr(imagecodecs, f"{codec_name}_decode")(encoded, **options)
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    return frame.tobytes()


for _transfer_syntax in CODEC_NAMES:
    get_decoder(_transfer_syntax).add_plugin("nnattn", (__name__, decode_frame.__name__))
