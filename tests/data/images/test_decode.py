import hashlib
import shutil
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from helpers import load_directory_task, read_csv, train_on_directories, write_class_directories
from PIL import Image

from mada import Predictor
from mada.data.errors import DataError
from mada.data.images import decode
from mada.data.images.decode import decode_image
from mada.data.images.file_metadata import read_file_metadata
from mada.data.images.image_format import ImageFormat

IMAGE_FORMAT = ImageFormat(16, 3, 1.0, "bilinear")
RAMP = np.tile(np.arange(16, dtype=np.uint8) * 17, (16, 1))
GRAY_IMAGE = Image.fromarray(RAMP)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (GRAY_IMAGE, "gray.png"),
        (GRAY_IMAGE.convert("P"), "palette.gif"),
        (GRAY_IMAGE.convert("RGBA"), "opaque.png"),
        (GRAY_IMAGE.convert("LA"), "gray_alpha.png"),
        (GRAY_IMAGE.convert("CMYK"), "cmyk.jpg"),
        (GRAY_IMAGE.convert("CMYK"), "cmyk.tif"),
        (Image.fromarray(RAMP.astype(np.uint16) * 257), "16_bit.png"),
        (Image.fromarray((RAMP.astype(np.uint16) * 257).astype(">u2")), "16_bit.tif"),
        (Image.fromarray(RAMP.astype(np.float32) / 255), "float.tif"),
        *(
            (Image.fromarray(RAMP.astype(np.uint16) << bit_shift), "few_bits.png")
            for bit_shift in (0, 2, 4, 6)
        ),
        *((Image.fromarray(RAMP.astype(dtype)), "32_bit.tif") for dtype in (np.int32, np.float32)),
        (Image.fromarray(np.dstack([np.full_like(RAMP, 255), RAMP])), "white_icon.png"),
        (Image.fromarray(np.dstack([np.zeros_like(RAMP), 255 - RAMP])), "black_icon.png"),
    ],
)
def test_decode_image_gives_same_pixels_for_every_mode(tmp_path, image, name):
    image.save(tmp_path / name, **{"quality": 100} if name.endswith("jpg") else {})
    pixels = decode_image(str(tmp_path / name), IMAGE_FORMAT)
    assert pixels.shape == (3, 16, 16) and np.abs(pixels.astype(int) - RAMP).max() <= 2


def test_decode_image_composites_transparency_on_white(tmp_path):
    Image.new("RGBA", (16, 16), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("P", (16, 16), 0).save(tmp_path / "keyed.png", transparency=0)
    assert all(
        decode_image(str(tmp_path / name), IMAGE_FORMAT).min() == 255 for name in ("clear.png", "keyed.png")
    )


def test_decode_image_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    GRAY_IMAGE.rotate(90).save(tmp_path / "rotated.jpg", exif=exif, quality=100)
    assert np.abs(decode_image(str(tmp_path / "rotated.jpg"), IMAGE_FORMAT).astype(int) - RAMP).max() <= 2


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (2000, 1200)])
def test_decode_image_resizes_any_input_size(tmp_path, size):
    Image.new("RGB", size, (9, 99, 199)).save(tmp_path / "a.jpg", quality=100)
    assert (
        pytest.approx(np.tile([9, 99, 199], (256, 1)), abs=2)
        == decode_image(str(tmp_path / "a.jpg"), IMAGE_FORMAT).reshape(3, -1).T
    )


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_decode_image_matches_timm_preprocessing(tmp_path, mode):
    from timm.data import create_transform

    coarse_image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8))
    photo = coarse_image.resize((640, 480), Image.Resampling.BICUBIC)
    photo.save(tmp_path / "a.png")
    expected = create_transform(
        224, crop_pct=0.875, crop_mode=mode, mean=(0.5,) * 3, interpolation="bicubic", normalize=False
    )(photo)
    pixels = decode_image(str(tmp_path / "a.png"), ImageFormat(224, 3, 0.875, "bicubic", mode))
    assert np.abs(pixels.astype(int) - expected.numpy()).mean() < 1.5


def test_decode_image_error_names_file_and_limit(tmp_path, monkeypatch):
    GRAY_IMAGE.save(tmp_path / "large.png")
    Image.fromarray(RAMP.astype(np.float32) - 1000).save(tmp_path / "scan.tif")
    with pytest.raises(DataError, match=r"scan\.tif: its values range from -1000"):
        decode_image(str(tmp_path / "scan.tif"), IMAGE_FORMAT)
    monkeypatch.setattr(decode, "MAX_PIXELS", 255)
    with pytest.raises(DataError, match=r"large\.png: more than 255 pixels"):
        decode_image(str(tmp_path / "large.png"), IMAGE_FORMAT)


def decodes_to_ramp(path):
    return np.abs(decode_image(str(path), IMAGE_FORMAT).astype(int) - RAMP).max() <= 3


def test_decode_image_reads_heic_and_ignores_corrupt_exif(tmp_path):
    shutil.copy(Path(__file__).with_name("ramp.heic"), tmp_path / "a.heic")  # GRAY_IMAGE, encoded losslessly.
    GRAY_IMAGE.save(tmp_path / "a.png", exif=b"Exif\0\0broken")
    assert decodes_to_ramp(tmp_path / "a.heic") and decodes_to_ramp(tmp_path / "a.png")


@pytest.mark.parametrize("bit_shift", [4, 8])
@pytest.mark.parametrize(("bands", "color_type"), [(3, 2), (4, 6)])
def test_decode_image_reads_16_bit_color_png(tmp_path, bit_shift, bands, color_type):
    values = np.dstack([RAMP.astype(np.uint16) << bit_shift] * 3 + [np.full(RAMP.shape, 65535)])[
        ..., :bands
    ].astype(">u2")
    chunks = [b"IHDR" + struct.pack(">2I5B", 16, 16, 16, color_type, 0, 0, 0)]
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)), b"IEND"]
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    assert decodes_to_ramp(tmp_path / "a.png")


def write_tiff(path, values, photometric, extra_samples=()):
    """Write an uncompressed little-endian TIFF according to the specification, without Pillow."""
    height, width, bands = np.atleast_3d(values).shape
    tags = {
        256: width,
        257: height,
        258: 8 * values.itemsize,
        259: 1,
        262: photometric,
        273: 8,
        277: bands,
        278: height,
    }
    tags |= {279: values.nbytes} | dict.fromkeys([338] * len(extra_samples), *extra_samples)
    entries = b"".join(struct.pack("<2H2I", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes(
        b"II*\0"
        + struct.pack("<I", 8 + values.nbytes)
        + values.tobytes()
        + struct.pack("<H", len(tags))
        + entries
        + bytes(4)
    )
    return path


def test_decode_image_reads_supported_tiffs_and_rejects_others(tmp_path):
    path, ramp_16_bit = tmp_path / "a.tif", RAMP.astype("<u2")
    for values in (255 - RAMP, 65535 - 257 * ramp_16_bit, 4095 - 16 * ramp_16_bit):
        assert decodes_to_ramp(write_tiff(path, values, photometric=0))
    assert decodes_to_ramp(write_tiff(path, np.dstack([16 * ramp_16_bit] * 3), photometric=2))
    GRAY_IMAGE.save(path, save_all=True, append_images=[GRAY_IMAGE.resize((4, 4))])
    assert decodes_to_ramp(path)
    GRAY_IMAGE.save(path, save_all=True, append_images=[GRAY_IMAGE])
    with pytest.raises(DataError, match=r"a\.tif: a TIFF with 2 pages"):
        decode_image(str(path), IMAGE_FORMAT)
    for bands, extra_samples in [(4, ()), (4, (0,)), (7, ())]:
        with pytest.raises(DataError, match=r"a\.tif: .*bands"):
            decode_image(str(write_tiff(path, np.dstack([RAMP] * bands), 2, extra_samples)), IMAGE_FORMAT)


def test_white_level_is_shared_by_set_and_saved_in_model(tmp_path):
    source = write_class_directories(tmp_path / "source")
    (tmp_path / "target").mkdir()
    for level in (200, 4000):
        Image.fromarray(np.full((16, 16), level, np.uint16)).save(tmp_path / "target" / f"{level}.png")
    task = load_directory_task(source, "target")
    assert [task.target.images[torch.tensor([row])].max() for row in (0, 1)] == [12, 249]
    train_on_directories(source, "target", "out=run")
    (prediction,), row = (
        Predictor("run").predict("target/200.png"),
        read_csv(tmp_path / "run" / "predictions.csv")[0],
    )
    assert prediction.confidence == pytest.approx(float(row["confidence"]), abs=1e-4)
    Image.fromarray(np.full((16, 16), 60_000, np.uint16)).save(tmp_path / "bright.png")
    with pytest.raises(DataError, match="from 0 to 4095"):
        list(Predictor("run").predict("bright.png"))


@pytest.mark.parametrize("shape", [(20, 80), (36, 20)])
def test_decode_image_does_not_crop_elongated_image(tmp_path, shape):
    pixels = np.zeros(shape, np.uint8)
    pixels[:4, :6] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert decode_image(str(tmp_path / "a.png"), IMAGE_FORMAT._replace(crop=0.875)).max() > 200


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_decode_image_downscales_large_image_in_strips(tmp_path, monkeypatch, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    GRAY_IMAGE.resize((701, 650), Image.Resampling.BILINEAR).convert(mode).save(
        path := tmp_path / "big.png", exif=exif
    )
    expected = decode_image(str(path), IMAGE_FORMAT)
    monkeypatch.setattr(decode, "_LARGE_IMAGE_PIXELS", 1000)
    assert np.abs(decode_image(str(path), IMAGE_FORMAT).astype(int) - expected).max() <= 4


COLOR_RAMP = np.dstack([RAMP, RAMP.T, 255 - RAMP])
COLOR_12_BIT = COLOR_RAMP.astype(np.uint16) * 16
ADOBE_RGB_PROFILE = imagecodecs.cms_profile("adobergb")


def write_planar_tiff(path, values, **options):
    tifffile.imwrite(path, values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", **options)


HIGH_BIT_DEPTH_WRITERS = {
    "planar.tif": lambda path: write_planar_tiff(path, COLOR_12_BIT),
    "lzw.tif": lambda path: write_planar_tiff(path, COLOR_12_BIT, compression="lzw", byteorder=">"),
    "rotated.tif": lambda path: write_planar_tiff(path, np.rot90(COLOR_12_BIT), extratags=[(274, "H", 1, 6)]),
    "cmyk.tif": lambda path: tifffile.imwrite(
        path, np.dstack([4080 - COLOR_12_BIT, np.zeros_like(RAMP)]), photometric="separated"
    ),
    "color.ppm": lambda path: path.write_bytes(b"P6 16 16 65535\n" + COLOR_12_BIT.astype(">u2").tobytes()),
    "declared.ppm": lambda path: path.write_bytes(b"P6 16 16 4095\n" + COLOR_12_BIT.astype(">u2").tobytes()),
    "color.jp2": lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(COLOR_12_BIT, level=0)),
}


@pytest.mark.parametrize("name", HIGH_BIT_DEPTH_WRITERS)
def test_decode_image_reads_12_bit_color_in_every_layout(tmp_path, name):
    HIGH_BIT_DEPTH_WRITERS[name](path := tmp_path / name)
    for file in (str(path), path.read_bytes()):
        assert np.abs(decode_image(file, IMAGE_FORMAT).transpose(1, 2, 0).astype(int) - COLOR_RAMP).max() <= 2


def test_decode_image_reads_12_bit_gray_alpha_png(tmp_path):
    values = np.dstack([RAMP.astype(np.uint16) * 16, np.full(RAMP.shape, 65535, np.uint16)])
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    assert decodes_to_ramp(tmp_path / "a.png")


def make_cmyk_profile():
    """Return an ICC profile in which L* falls linearly with the black ink, and no other ink has an effect."""
    identity = struct.pack(">9i", *np.eye(3, dtype=int).ravel() * 2**16)
    curve = bytes(range(256))
    table = (
        b"mft1"
        + bytes([0, 0, 0, 0, 4, 3, 2, 0])
        + identity
        + 4 * curve
        + bytes([255, 128, 128, 0, 128, 128] * 8)
        + 3 * curve
    )
    header = struct.pack(">3I", 144 + len(table), 0, 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + struct.pack(">I4s2I", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("name", "mode", "color", "profile", "expected"),
    [
        ("a.jpg", "RGB", (93, 139, 75), ADOBE_RGB_PROFILE, (60, 140, 70)),
        ("a.png", "RGBA", (93, 139, 75, 255), ADOBE_RGB_PROFILE, (60, 140, 70)),
        ("a.png", "RGBA", (93, 139, 75, 0), ADOBE_RGB_PROFILE, (255, 255, 255)),
        ("a.png", "P", (93, 139, 75), ADOBE_RGB_PROFILE, (60, 140, 70)),
        ("a.png", "L", 55, imagecodecs.cms_profile("gray", gamma=1.0), (128, 128, 128)),
        ("a.png", "I;16", 55 * 257 * 2, imagecodecs.cms_profile("gray", gamma=1.0), (175, 175, 175)),
        ("a.tif", "CMYK", (200, 0, 200, 127), make_cmyk_profile(), (119, 119, 119)),
        ("a.png", "L", 55, ADOBE_RGB_PROFILE, (55, 55, 55)),
        ("a.png", "RGB", (93, 139, 75), ADOBE_RGB_PROFILE[:100], (93, 139, 75)),
    ],
    ids=["rgb", "opaque", "clear", "palette", "gray", "16_bit", "cmyk", "mismatched", "corrupt"],
)
def test_decode_image_applies_icc_profile(
    tmp_path, monkeypatch, name, mode, color, profile, expected, is_large
):
    if is_large:
        monkeypatch.setattr(decode, "_LARGE_IMAGE_PIXELS", 1000)
    Image.new(mode, (130, 130), color).save(tmp_path / name, icc_profile=profile, quality=100)
    assert decode_image(str(tmp_path / name), IMAGE_FORMAT)[:, 8, 8].tolist() == pytest.approx(
        expected, abs=3
    )


def test_cache_key_is_content_hash_unless_decoding_was_revised(tmp_path):
    image = Image.fromarray(COLOR_RAMP)
    image.save("plain.jpg")
    image.save("srgb.jpg", icc_profile=imagecodecs.cms_profile("srgb"))
    Path("16_bit.png").write_bytes(imagecodecs.png_encode(COLOR_12_BIT))
    tifffile.imwrite("interleaved.tif", COLOR_12_BIT, photometric="rgb")
    image.save("adobe.jpg", icc_profile=ADOBE_RGB_PROFILE)
    write_planar_tiff("planar.tif", COLOR_12_BIT)
    paths = ["plain.jpg", "srgb.jpg", "16_bit.png", "interleaved.tif", "adobe.jpg", "planar.tif"]
    is_content_hash = [
        hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32] == digest.decode()
        for path, digest in zip(paths, read_file_metadata(paths)["digest"], strict=True)
    ]
    assert is_content_hash == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    ("colors", "alpha", "has_note"),
    [
        (COLOR_RAMP, RAMP // 4, True),
        (COLOR_RAMP, 0 * RAMP, True),
        (COLOR_RAMP, (RAMP > 200).astype(np.uint8) * 255, False),
        (0 * COLOR_RAMP, RAMP // 4, False),
    ],
    ids=["stain", "empty", "cutout", "icon"],
)
def test_fourth_channel_of_data_is_reported(tmp_path, image_directories, colors, alpha, has_note):
    Image.fromarray(np.dstack([colors, alpha])).save(tmp_path / "a.png")
    notes = load_directory_task(image_directories[0], "a.png").notes
    assert any("fourth channel" in note for note in notes) == has_note


def test_default_install_has_no_heif_encoder():
    requirements = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    assert '"pi-heif' in requirements and '"pillow-heif' not in requirements
