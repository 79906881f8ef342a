import errno
import hashlib
import io
import struct
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from torchvision import transforms

from czsl_cache import RunError
from czsl_cache.backbones.transforms import Preprocess
from czsl_cache.images import decoding as images
from czsl_cache.images.decoding import ImageReadError, decode_image

RAMP = np.tile(np.linspace(0, 255, 48).astype(np.uint8), (32, 1))
COLOUR = np.stack([RAMP, RAMP[:, ::-1], np.tile(np.arange(32, dtype=np.uint8)[:, None] * 8, 48)], axis=-1)
GREY = np.stack([RAMP] * 3, axis=-1)


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_rotated_image(image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(
        Image.fromarray(COLOUR).transpose(Image.Transpose.ROTATE_90), image_format, exif=exif.tobytes(), quality=98
    )


def create_samples():
    colour = Image.fromarray(COLOUR)
    rgba = np.dstack([COLOUR, np.full_like(RAMP, 255)])
    on_white = COLOUR.copy()
    rgba[:16] = 0
    on_white[:16] = 255
    palette = colour.quantize(255)
    palette.putpalette((palette.getpalette() + [0] * 768)[:768])
    palette.paste(255, (0, 0, 48, 16))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return {
        "jpeg": (encode_image(colour, "JPEG", quality=98), COLOUR),
        "webp": (encode_image(colour, "WEBP", lossless=True), COLOUR),
        "cmyk": (encode_image(colour.convert("CMYK"), "JPEG", quality=98), COLOUR),
        "palette": (encode_image(colour.quantize(256), "PNG"), COLOUR),
        "grey": (encode_image(Image.fromarray(RAMP), "PNG"), GREY),
        "16-bit png": (encode_image(Image.fromarray(RAMP.astype(np.uint16) * 257), "PNG"), GREY),
        "16-bit tiff": (encode_image(Image.fromarray(RAMP.astype(np.uint16) * 257), "TIFF"), GREY),
        "float": (encode_image(Image.fromarray(RAMP / np.float32(255)), "TIFF"), GREY),
        "alpha": (encode_image(Image.fromarray(rgba), "PNG"), on_white),
        "grey alpha": (
            encode_image(Image.fromarray(np.dstack([RAMP, rgba[..., 3]])), "PNG"),
            np.where(rgba[..., 3:], GREY, 255),
        ),
        "palette alpha": (encode_image(palette, "PNG", transparency=255), on_white),
        "rotated jpeg": (encode_rotated_image("JPEG"), COLOUR),
        "rotated png": (encode_rotated_image("PNG"), COLOUR),
        "rotated webp": (encode_rotated_image("WEBP"), COLOUR),
        "profile": (encode_image(colour, "PNG", icc_profile=profile), COLOUR),
        "renamed profile": (
            encode_image(
                colour, "PNG", icc_profile=profile.replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be"))
            ),
            COLOUR,
        ),
        "broken profile": (encode_image(colour, "PNG", icc_profile=b"nonsense"), COLOUR),
    }


@pytest.mark.parametrize("name", create_samples())
def test_each_sample_decodes_to_upright_srgb_on_white(name):
    content, expected = create_samples()[name]
    pixels = np.asarray(decode_image(content, 224))
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).mean() < 4


def test_damaged_and_oversized_images_raise_read_errors(tmp_path):
    jpeg = encode_image(Image.fromarray(COLOUR), "JPEG", quality=98)
    for content, reason in ((jpeg[:-200], "damaged"), (b"", "not an image"), (b"<html>", "not an image")):
        with pytest.raises(ImageReadError, match=reason):
            decode_image(content, 224)
    for side in (11_500, 20_000):  # The file has only a header, so the size check must precede decoding.
        with pytest.raises(ImageReadError, match="120 megapixels"):
            decode_image(encode_image(Image.new("1", (side, side)), "PNG")[:100], 224)
    with (tmp_path / "large").open("wb") as file:
        file.truncate(images.MAX_BYTES + 1)
    with pytest.raises(ImageReadError, match="256 MB"):
        images.read_image_bytes(str(tmp_path / "large"))


@pytest.mark.parametrize("size", [(136, 102), (301, 517), (224, 224)])
@pytest.mark.parametrize("resize", [224, 256])
def test_crop_matches_torchvision(size, resize):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)).resize(size)
    actual = Preprocess(224, (), (), "bicubic", resize).render_view(image, "crop", "")
    expected = transforms.CenterCrop(224)(transforms.Resize(resize, transforms.InterpolationMode.BICUBIC)(image))
    assert np.abs(actual.astype(int) - np.asarray(expected)).max() <= 2


def test_padding_preserves_all_pixels_and_augmentation_is_seeded_by_the_key():
    preprocess = Preprocess(48, (), (), "bicubic", 48)
    image = Image.fromarray(COLOUR)
    assert np.array_equal(preprocess.render_view(image, "pad", "")[8:40], COLOUR)
    views = [
        preprocess.render_view(image, view, key).tobytes()
        for view, key in [("aug0", "a")] * 2 + [("aug1", "a"), ("aug0", "b")]
    ]
    assert views[0] == views[1] and len(set(views)) == 3
    for view in ("crop", "pad", "aug0", "shift1"):
        assert preprocess.render_view(Image.new("RGB", (1, 5000)), view, "").shape == (48, 48, 3)


@pytest.mark.parametrize("view, is_flipped", [("shift1", True), ("shift2", False)])
def test_a_shifted_view_keeps_the_whole_image_at_a_seeded_offset(view, is_flipped):
    preprocess = Preprocess(48, (), (), "bicubic", 48)
    pixels = np.zeros((24, 48, 3), np.uint8)
    pixels[10:14, :4, 0] = 255
    pixels[10:14, -4:, 2] = 255
    views = [preprocess.render_view(Image.fromarray(pixels), view, key) for key in "aab"]
    assert np.array_equal(views[0], views[1]) and not np.array_equal(views[0], views[2])
    red_column, _, blue_column = views[0].sum(0).argmax(0)
    assert abs(red_column - blue_column) >= 32
    assert (red_column > blue_column) == is_flipped


def assert_decodes_to(content, expected, tolerance=4):
    pixels = np.asarray(decode_image(content, 224))
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).mean() < tolerance


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_matches_pillow(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(Image.fromarray(COLOUR), image_format, exif=exif)
    assert decode_image(content, 224).tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(content))).tobytes()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("tag, tag_type", [(0x011A, 2), (0x0128, 2), (0x010F, 11), (0x8769, 2)])
def test_a_mistyped_exif_tag_keeps_the_orientation(image_format, tag, tag_type):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack(
        "<HHI4s", tag, tag_type, 4 // (tag_type // 3 + 1), b"abc"
    )
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    image = Image.fromarray(COLOUR).transpose(Image.Transpose.ROTATE_90)
    assert_decodes_to(encode_image(image, image_format, exif=exif, quality=98), COLOUR)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"not a TIFF header", b"II*\0", b"II*\0\xff\xff\xff\x7f", b"II+\0\x08\0\0\0"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_malformed_exif_header_is_ignored(image_format, exif):
    assert_decodes_to(
        encode_image(Image.fromarray(COLOUR), image_format, exif=b"Exif\0\0" + exif, quality=98, dpi=(72, 72)), COLOUR
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "AVIF"])
def test_no_corrupt_exif_byte_makes_an_image_unreadable(image_format):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x011A: 72.0, 0x0128: 2})
    content = encode_image(Image.new("RGB", (32, 16)), image_format, exif=exif)
    start = content.index(b"MM\0*")
    for offset in range(38):
        for value in (b"\0", b"\2", b"\xff"):
            size = decode_image(content[: start + offset] + value + content[start + offset + 1 :], 224).size
            assert size == (16, 32) or offset < 22  # The header and the orientation tag end at byte 22.


def test_large_png_metadata_is_accepted():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", " " * 5_000_000, zip=True)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(3_000_000)
    assert_decodes_to(encode_image(Image.fromarray(COLOUR), "PNG", pnginfo=metadata), COLOUR)
    assert_decodes_to(encode_image(Image.fromarray(COLOUR), "PNG", icc_profile=profile), COLOUR)


def test_heif_and_mpo_are_decoded():
    image = Image.fromarray(COLOUR)
    assert_decodes_to(
        encode_image(image, "MPO", save_all=True, append_images=[Image.fromarray(GREY)], quality=98), COLOUR
    )
    pillow_heif.register_heif_opener()
    content = encode_rotated_image("HEIF")
    assert_decodes_to(content, COLOUR)
    with pytest.raises(ImageReadError):
        decode_image(content[:-100], 224)
    assert_decodes_to(encode_image(image, "AVIF", quality=95), COLOUR)
    assert {".jpe", ".mpo", ".heif", ".heic"} <= images.IMAGE_SUFFIXES


def encode_tiff(values, photometric=1):
    """Return an uncompressed TIFF with the sample type and byte order of `values`, which Pillow cannot write."""
    order = ">" if values.dtype.byteorder == ">" else "<"
    height, width, sample_count = np.atleast_3d(values).shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: photometric, 273: 8, 277: sample_count}
    tags |= {278: height, 279: values.nbytes, 339: " uif".index(values.dtype.kind)}
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + values.nbytes)
    entries = b"".join(struct.pack(f"{order}HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    return header + values.tobytes() + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    "dtype, white_level",
    [
        *(("<u2", level) for level in (255, 1023, 4095, 16383, 65535)),
        (">u2", 4095),
        ("<i2", 32767),
        *(("<i4", level) for level in (255, 4095, 65535, 2**31 - 1)),
        ("<u4", 2**32 - 1),
        *(("<f4", level) for level in (1, 1.02, 1.5, 8, 255, 258, 4095, 65535, 1e6)),
    ],
)
def test_the_white_level_of_a_tiff_is_inferred(dtype, white_level):
    values = (RAMP / 255 * white_level).astype(dtype)
    assert_decodes_to(encode_tiff(values), GREY)


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
@pytest.mark.parametrize("white_level", [255, 4095, 65535])
def test_the_white_level_of_an_rgb_tiff_is_inferred(dtype, white_level):
    assert_decodes_to(encode_tiff((COLOUR / 255 * white_level).astype(dtype), photometric=2), COLOUR, tolerance=1)


def test_dark_inverted_and_non_finite_tiff_values():
    assert_decodes_to(encode_tiff((RAMP // 8).astype("<u2") * 257), GREY // 8, tolerance=0.1)
    assert_decodes_to(encode_tiff((RAMP / 255 / 8).astype("<f4")), GREY // 8, tolerance=1)
    assert_decodes_to(encode_tiff((255 - RAMP).astype("<u2") * 257, photometric=0), GREY)
    values = RAMP / np.float32(255)
    values[0, :4] = np.nan, np.inf, -np.inf, 1e9
    assert_decodes_to(encode_tiff(values), GREY)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_only_high_bit_depth_files_have_salted_keys():
    def is_salted(content):
        return images.compute_content_key(content) != hashlib.sha256(content).hexdigest()[:32]

    samples = create_samples()
    expected_names = {name for name in samples if name.startswith(("16-bit", "float"))}
    assert {name for name, (content, _) in samples.items() if is_salted(content)} == expected_names
    assert is_salted(encode_tiff(RAMP.astype("<i4"))) and is_salted(encode_tiff(COLOUR.astype(">u2"), photometric=2))
    assert not any(map(is_salted, [encode_tiff(RAMP), encode_tiff(COLOUR, photometric=2), b"II*\0 damaged", b""]))


@pytest.mark.parametrize(
    "error", [MemoryError(), *(OSError(code, "failure") for code in (errno.EMFILE, errno.ENOMEM, errno.EIO))]
)
def test_a_transient_failure_is_not_an_unreadable_image(tmp_path, monkeypatch, error):
    def raise_error(*args, **kwargs):
        raise error

    monkeypatch.setattr(images, "open", raise_error, raising=False)
    monkeypatch.setattr(Image, "open", raise_error)
    with pytest.raises(RunError):
        images.compute_content_keys([str(tmp_path / "1.jpg")])
    with pytest.raises(RunError):
        decode_image(b"", 224)


DECODE_UNDER_MEMORY_LIMITS = """
import resource, sys
from czsl_cache import RunError
from czsl_cache.images.decoding import decode_image, read_image_bytes

content, small_content = map(read_image_bytes, sys.argv[1:])
decode_image(small_content, 1)
status = open("/proc/self/status").read()
baseline = int(status.split("VmData:")[1].split()[0]) * 1024
hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
for megabytes in (4, 12, 20, 28, 36, 44, 60, 500):
    resource.setrlimit(resource.RLIMIT_DATA, (baseline + megabytes * 10**6, hard_limit))
    try:
        print(decode_image(content, 2000).width)
    except RunError:
        print("RunError")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_DATA")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_allocation_failure_is_not_reported_as_damage(tmp_path, image_format):
    paths = [tmp_path / "large", tmp_path / "small"]
    for path, side in zip(paths, (2000, 16), strict=True):
        path.write_bytes(
            encode_image(Image.new("RGB", (side, side)), image_format, progressive=True, compression="tiff_lzw")
        )
    process = subprocess.run([sys.executable, "-c", DECODE_UNDER_MEMORY_LIMITS, *paths], capture_output=True, text=True)
    assert set(process.stdout.split()) == {"RunError", "2000"} and process.returncode == 0, process.stderr
