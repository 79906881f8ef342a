"""HDR, wide-gamut, 12-bit and very large files decode as they look, also in an exported model's script."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from czsl_cache.images.decoding import ImageReadError, decode_image
from czsl_cache.inference.export import writer

RED = (200, 30, 30)
SRGB_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
TO_XYZ = {
    9: np.array([[0.6370, 0.1446, 0.1689], [0.2627, 0.6780, 0.0593], [0.0, 0.0281, 1.0610]]),
    12: np.array([[0.4866, 0.2657, 0.1982], [0.2290, 0.6917, 0.0793], [0.0, 0.0451, 1.0439]]),
}
RAMP = np.linspace(0, 1, 64 * 4).reshape(4, 64)


def encode_red(primaries, transfer):
    """Return the signal of `RED`, from 0 to 1, with sRGB's white at 203 nits."""
    linear = np.linalg.solve(TO_XYZ[primaries], SRGB_TO_XYZ @ ((np.array(RED) / 255 + 0.055) / 1.055) ** 2.4)
    if transfer == 16:
        power = (linear * 0.0203) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    if transfer == 18:
        display = linear * 0.203
        scene = display * (TO_XYZ[9][1] @ display) ** (-0.2 / 1.2)
        return np.where(
            scene <= 1 / 12, np.sqrt(3 * scene), 0.1788 * np.log(np.maximum(12 * scene - 0.2847, 1e-9)) + 0.56
        )
    return 1.055 * linear ** (1 / 2.4) - 0.055


def encode_png(samples, chunks=()):
    """Pillow writes no 16-bit colour PNG."""

    def format_chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    parts = [(b"IHDR", header), *chunks, (b"IDAT", pixels), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(format_chunk(*part) for part in parts)


@pytest.fixture(params=["product", "script"])
def decode(request, tmp_path):
    """Return a function from a file's content to its pixels."""
    if request.param == "product":
        return lambda content: np.asarray(decode_image(content, 672))

    pytest.importorskip("onnxruntime")
    script = writer._compose_script()
    assert "czsl_cache" not in script
    max_pixels = Image.MAX_IMAGE_PIXELS
    request.addfinalizer(lambda: setattr(Image, "MAX_IMAGE_PIXELS", max_pixels))
    namespace = {"__name__": "predict"}
    exec(script, namespace)

    def decode_with_script(content):
        (tmp_path / "image").write_bytes(content)
        return np.asarray(namespace["open_image"](tmp_path / "image", 672))

    return decode_with_script


@pytest.mark.parametrize("primaries, transfer", [(9, 16), (9, 18), (12, 13)])
def test_a_heif_file_is_converted_from_its_nclx_profile(primaries, transfer):
    samples = np.rint(np.tile(encode_red(primaries, transfer), (64, 64, 1)) * 65535).astype(np.uint16)
    content = io.BytesIO()
    codes = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    pillow_heif.from_bytes("RGB;16", (64, 64), samples.tobytes()).save(content, quality=95, full_range_flag=1, **codes)
    assert decode_image(content.getvalue(), 1).getpixel((32, 32)) == pytest.approx(RED, abs=8)


def test_a_png_is_converted_from_its_cicp_chunk(decode):
    samples = np.rint(np.tile(encode_red(9, 16), (4, 4, 1)) * 65535)
    assert decode(encode_png(samples, [(b"cICP", bytes([9, 16, 0, 1]))]))[0, 0] == pytest.approx(RED, abs=8)


@pytest.mark.parametrize("white_level", [1023, 4095, 65535])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_a_png_gets_the_white_level_of_its_values(decode, white_level, channel_count):
    samples = np.rint(np.repeat(RAMP[..., None], channel_count, 2) * white_level)
    samples[..., 3:] = 65535
    np.testing.assert_allclose(decode(encode_png(samples))[..., 0], 255 * RAMP, atol=1)


@pytest.mark.parametrize("samples", [(4095 * RAMP).astype(np.uint16), RAMP.astype(np.float32)])
def test_a_12_bit_or_float_tiff_is_not_black(decode, samples):
    content = io.BytesIO()
    Image.fromarray(samples).save(content, "TIFF")
    np.testing.assert_allclose(decode(content.getvalue())[..., 0], 255 * RAMP, atol=1)


@pytest.fixture(scope="module")
def phone_jpeg():
    content = io.BytesIO()
    Image.new("L", (16320, 12240), 90).save(content, "JPEG")
    return content.getvalue()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_200_megapixel_jpeg_is_decoded_at_a_reduced_scale(decode, phone_jpeg):
    pixels = decode(phone_jpeg)
    assert (pixels.shape, pixels[0, 0, 0]) == ((1530, 2040, 3), 90)


def test_a_jpeg_over_the_limit_is_refused(phone_jpeg):
    content = phone_jpeg.replace(struct.pack(">HH", 12240, 16320), struct.pack(">HH", 16320, 16320))
    with pytest.raises(ImageReadError, match="250 megapixels"):
        decode_image(content, 672)
