"""Image benchmarks, in the directory layouts of their official archives."""

from pathlib import Path
from typing import Literal, NamedTuple

from mada.data.errors import DataError, format_truncated_list
from mada.data.readers.image_folder import read_listing
from mada.data.readers.listing import Listing, ReaderOptions
from mada.data.readers.tables import read_table

Role = Literal["source", "target", "test"]


class Benchmark(NamedTuple):
    """The layout of a benchmark.

    Attributes
    ----------
    title : str
        Its name in messages.
    download_source : str
        Where to obtain it.
    base_directories : tuple of str
        Directories under ``data.root`` that may contain the domains. Error messages recommend the first.
    domains : tuple of str
        Names of the domain directories.
    """

    title: str
    download_source: str
    base_directories: tuple[str, ...] = ()
    domains: tuple[str, ...] = ()


_OFFICE_HOME_DOMAINS = ("Art", "Clipart", "Product", "Real World")
_OFFICE_HOME_DIRECTORIES = (
    "office_home",
    "OfficeHomeDataset_10072016",
    "office_home/OfficeHomeDataset_10072016",
)
BENCHMARKS = {
    "office31": Benchmark(
        "Office-31",
        "its authors' page (Saenko et al., 2010; domain_adaptation_images.tar.gz)",
        ("office31", "domain_adaptation_images", "office31/domain_adaptation_images"),
        ("amazon", "dslr", "webcam"),
    ),
    "office_home": Benchmark("Office-Home", "hemanthdv.org", _OFFICE_HOME_DIRECTORIES, _OFFICE_HOME_DOMAINS),
    "office_home_rsut": Benchmark(
        "Office-Home RS-UT",
        "hemanthdv.org, with the *_RS.txt and *_UT.txt lists of SENTRY (Prabhu et al., 2021)",
        _OFFICE_HOME_DIRECTORIES,
        _OFFICE_HOME_DOMAINS[1:],
    ),
    "visda2017": Benchmark(
        "VisDA-2017", "csr.bu.edu/ftp/visda17/clf/", ("visda2017",), ("train", "validation", "test")
    ),
    "domainnet": Benchmark(
        "DomainNet",
        "csr.bu.edu/ftp/visda/2019/multi-source/, with its *_train.txt and *_test.txt lists",
        ("domainnet",),
        ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
    ),
    "pacs": Benchmark(
        "PACS",
        "its authors' page (Li et al., 2017)",
        ("pacs", "pacs/kfold", "PACS", "PACS/kfold", "kfold"),
        ("art_painting", "cartoon", "photo", "sketch"),
    ),
    "shifts": Benchmark(
        "The shift suite",
        "the sources that docs/data.md names",
        (
            "shifts/styles",
            "shifts/aerial",
            "shifts/blood",
            "shifts/kannada",
            "shifts/plants",
            "shifts/signs",
            "shifts/waste",
        ),
        (
            "photo",
            "cartoon",
            "near",
            "far",
            "lab1",
            "lab2",
            "main",
            "dig",
            "plantvillage",
            "plantdoc",
            "gtsrb",
            "belgium",
            "trashnet",
            "realwaste",
        ),
    ),
}
BENCHMARKS_WITH_TEST_SPLIT = {"domainnet"}
_MNIST_M = Benchmark("MNIST-M", "its authors' page (Ganin et al., 2016; mnist_m.tar.gz)")


def read_domain(benchmark_name: str, domain: str, role: Role, root: Path) -> Listing:
    """List one domain of a benchmark.

    Parameters
    ----------
    benchmark_name : str
        A key of ``BENCHMARKS``.
    domain : str
        Name of the domain. Case and punctuation are ignored.
    role : {"source", "target", "test"}
        Selects the list file, for the benchmarks that have several per domain.
    root : Path
        ``data.root``.
    """
    benchmark, domain_key = BENCHMARKS[benchmark_name], _normalize_name(domain)
    canonical_name = next((name for name in benchmark.domains if _normalize_name(name) == domain_key), None)
    if canonical_name is None:
        raise DataError(
            f"{benchmark.title} has no domain {domain!r}. "
            f"Set data.{role} to one of: {format_truncated_list(benchmark.domains, len(benchmark.domains))}."
        )
    for base_directory in [*(root / name for name in benchmark.base_directories), root]:
        for path in base_directory.glob("*"):
            if _normalize_name(path.name) == domain_key and path.is_dir():
                return _read_domain_directory(benchmark_name, path, role)
    raise _create_not_found_error(benchmark, root / benchmark.base_directories[0] / canonical_name)


def _read_domain_directory(benchmark_name: str, directory: Path, role: Role) -> Listing:
    if benchmark_name == "domainnet":
        suffix = "_test.txt" if role == "test" else "_train.txt"
    elif benchmark_name == "office_home_rsut":
        suffix = "_RS.txt" if role == "source" else "_UT.txt"
    elif benchmark_name == "visda2017" and directory.name == "test":
        return _read_visda_test(directory)
    else:
        return read_listing(directory)
    base_directory = directory.parent
    for pattern in (f"*{suffix}", f"image_list/*{suffix}"):
        for list_path in sorted(base_directory.glob(pattern)):
            if _normalize_name(list_path.name).startswith(_normalize_name(directory.name)):
                return read_table(list_path, ReaderOptions(base_directory))
    expected_path = base_directory / (directory.name.replace(" ", "") + suffix)
    raise _create_not_found_error(BENCHMARKS[benchmark_name], expected_path)


def _read_visda_test(directory: Path) -> Listing:
    """List VisDA's test domain. Its subdirectories are not classes; its labels index the training classes."""
    listing = read_listing(directory / "image_list.txt")
    classes = sorted(path.name for path in (directory.parent / "train").glob("*") if path.is_dir())
    id_to_name = {str(class_id): name for class_id, name in enumerate(classes)}
    return listing.rename_labels(id_to_name)._replace(id_to_name=None)


def read_mnist_m(root: Path, split: Literal["train", "test"]) -> Listing:
    """List MNIST-M (Ganin et al., 2016) from ``mnist_m/mnist_m_<split>/`` and its ``_labels.txt`` file."""
    image_directory = root / "mnist_m" / f"mnist_m_{split}"
    labels_path = image_directory.with_name(f"{image_directory.name}_labels.txt")
    if not labels_path.is_file():
        raise _create_not_found_error(_MNIST_M, labels_path)
    return read_table(labels_path, ReaderOptions(image_directory))


def _create_not_found_error(benchmark: Benchmark, expected_path: Path) -> DataError:
    return DataError(
        f"{benchmark.title} was not found. Download it from {benchmark.download_source}, "
        f"and extract it so that {expected_path} exists, or set data.root."
    )


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
