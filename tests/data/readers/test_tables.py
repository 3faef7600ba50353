import shutil
from pathlib import Path

import pytest
from helpers import get_label_names, load_directory_task, save_image, write_class_directories

from mada.data.datasets.integer_labels import reconcile_ids
from mada.data.errors import DataError
from mada.data.readers.image_folder import read_listing
from mada.data.readers.listing import ReaderOptions


def name_integer_labels(listing):
    return reconcile_ids([listing])[0][0]


@pytest.fixture
def write_table(tmp_path):
    save_image(tmp_path / "set" / "cat" / "a b.png")
    save_image(tmp_path / "set" / "dog" / "é,2.JPG")

    def write_file(name, text, encoding="utf-8"):
        (tmp_path / "set" / name).write_bytes(text.encode(encoding))
        return tmp_path / "set" / name

    return write_file


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cat/a b.png cat\ndog/é,2.JPG dog\n"),
        ("a.txt", "\ufeffcat/a b.png 7\r\n\r\n  \r\n./dog/é,2.JPG\t3 \r\n"),
        ("a.txt", '# made by a script\npath label\n"cat\\a b.png" 0\ndog\\é,2.JPG 1'),
        ("a.txt", "/mnt/elsewhere/set/cat/a b.png 0\n/mnt/elsewhere/set/dog/é,2.JPG 1\n"),
        ("a.csv", 'path,label\ncat/a b.png,cat\n"dog/é,2.JPG",dog\n'),
        ("a.CSV", "\ufeffsep=;\r\nLabel ; Path;;\r\ncat;cat/a b.png;;\r\n;;;\r\ndog;dog/é,2.JPG;;\r\n"),
        (
            "a.csv",
            'My images\n\n,file_name,class,note\n0,cat/a b.png,0.0,"two\nlines"\n1,"dog/é,2.JPG",1.0,\n',
        ),
        ("a.txt", "cat/a b.png\tcat\ttrain\ndog/é,2.JPG\tdog\tval\n"),
        ("a.txt", "cat/a b.png;cat;train\ndog/é,2.JPG;dog;val\n"),
        ("a.txt", "image\tsplit\tlabels\ncat/a b.png\ttrain\tcat\ndog/é,2.JPG\tval\tdog\n"),
        ("a.csv", "Bild;Tier\ncat/a b.png;cat\ndog/é,2.JPG;dog\ncat/a b.png;cat\n"),
        ("a.csv", 'id,label\na b,cat\n"é,2",dog\n'),
        ("a.csv", 'image_id,category,target\ncat/a b,cat,0\n"dog/é,2",dog,1\n'),
        ("a.csv", 'filename, cat, dog, bird\ncat/a b.png, 1, 0, 0\n"dog/é,2.JPG", 0, 1, 0\n'),
        ("a.csv", "filename;cat;dog\ncat/a b.png;TRUE;FALSE\ndog/é,2.JPG;0,0;1,0\n"),
        (
            "a.csv",
            "choice,id,image\ncat,1,/data/upload/3/0a1b2c3d-a%20b.png\n"
            'dog,2,"/data/upload/3/ffff0000-é,2.JPG"\n',
        ),
        (
            "a.csv",
            'image,choice\n/data/local-files/?d=set/cat/a%20b.png,"{""choices"":[""cat""]}"\n'
            "/data/local-files/?d=set/dog/%C3%A9%2C2.JPG,['dog']",
        ),
        ("a.jsonl", '{"file_name": "cat/a b.png", "label": 0}\n\n{"label": 1, "file_name": "dog/é,2.JPG"}\n'),
        ("a.tsv", "path\tlabel\rcat/a b.png\tcat\rdog/é,2.JPG\tdog\r"),
    ],
)
def test_table_reader_parses_common_formats(tmp_path, write_table, name, text):
    listing = name_integer_labels(read_listing(write_table(name, text)))
    assert listing.paths[:2] == [str(tmp_path / "set/cat/a b.png"), str(tmp_path / "set/dog/é,2.JPG")]
    assert listing.labels[:2] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", "cat/a b.png\n"), ("a.txt", "cat/a b.png -1\n"), ("a.csv", "path\ncat/a b.png\n")],
)
def test_table_reader_accepts_missing_labels(write_table, name, text):
    assert read_listing(write_table(name, text)).labels == [""]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "cat/a b.png 0\ncat/a b.png 1\n", "'0' on line 1 and '1' on line 2"),
        ("a.txt", "cat/a b.png 0\nsomething else\n", "line 2"),
        ("a.txt", "\n", "lists no images"),
        ("a.txt", "bird/x.png 0\n", "were not found"),
        ("a.csv", "cat/a b.png,cat\n", "no 'path' column"),
        ("a.csv", "path,label\ndog/é,2.JPG,dog\n", "line 2.*Quote"),
        ("a.csv", "path,label,label\ncat/a b.png,cat,dog\n", "two columns"),
        ("a.csv", "filename,cat,dog\ncat/a b.png,1,1\n", "line 2.*multi-label"),
        ("a.csv", 'image,labels\ncat/a b.png,"[""a"", ""b""]"\n', "multi-label"),
        ("a.csv", "image,labels\ncat/a b.png,rust\nx.png,scab\ny.png,rust scab\n", "line 4.*multi-label"),
        ("a.csv", "left,right,label\ncat/a b.png,cat/a b.png,cat\n", "'left', 'right'.*data.path_column"),
        (
            "a.csv",
            "path,class,category\ncat/a b.png,cat,pet\nx.png,dog,pet\n",
            "'class', 'category'.*data.label_column",
        ),
        ("a.txt", "cat/a b.png cat train\nx.png dog val\n", "one label or two columns"),
        ("a.txt", "cat/a b.png 3 17\n", "one label or two columns"),
        ("a.jsonl", '{"file_name": "cat/a b.png"}\n[1]\n', "line 2"),
        ("a.csv", "path,a,b\ncat/a b.png,1,0\nx.png,0,1\ny.png,n/a,0\n", "line 4: a is 'n/a'"),
        ("a.xlsx", "PK", r"\.csv file"),
    ],
)
def test_ambiguous_table_error_states_cause(write_table, name, text, message):
    with pytest.raises(DataError, match=message):
        read_listing(write_table(name, text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_table_reader_rejects_other_encodings(write_table, encoding):
    with pytest.raises(DataError, match="UTF-8"):
        read_listing(write_table("a.csv", "path\nété.png\n", encoding))


def test_conflicting_class_ids_resolve_by_directory_name_or_raise(tmp_path, write_table):
    for seed, name in enumerate(["cat/2.png", "dog/2.png", "x.png"], 1):
        save_image(tmp_path / "set" / name, seed=seed)
    first = write_table("a.txt", "cat/a b.png 0\ndog/é,2.JPG 1\n")
    task = load_directory_task(first, write_table("b.txt", "cat/2.png 1\ndog/2.png 0\n"))
    assert get_label_names(task, task.target) == ["cat", "dog"] and "contradict" in task.notes[0]

    unnamed_table = write_table("c.txt", "x.png 1\n")
    task = load_directory_task(first, unnamed_table)
    assert get_label_names(task, task.target) == ["dog"]
    with pytest.raises(DataError, match="ambiguous"):
        load_directory_task(f"[{first},{first.with_name('b.txt')}]", unnamed_table)
    with pytest.raises(DataError, match="contradict"):
        load_directory_task(first, write_table("d.txt", "cat/a b.png 1\nx.png 1\n"))


def test_class_ids_are_never_matched_by_index(tmp_path, write_table):
    save_image(tmp_path / "set" / "x.png")
    with pytest.raises(DataError, match="is a source class"):
        load_directory_task(write_class_directories(tmp_path / "source"), write_table("a.txt", "x.png 0\n"))


def test_path_resolution_preserves_domain(tmp_path):
    save_image(tmp_path / "office" / "amazon" / "images" / "pen" / "1.jpg")
    expected = save_image(tmp_path / "office" / "webcam" / "images" / "pen" / "1.jpg")
    table_path = tmp_path / "office" / "amazon" / "webcam.txt"
    table_path.write_text("/data/office/webcam/images/pen/1.jpg 0\n")
    assert read_listing(table_path, ReaderOptions(tmp_path / "office")).paths == [str(expected)]
    with pytest.raises(DataError, match="were not found"):
        read_listing(table_path)


@pytest.mark.parametrize(
    ("name", "domain", "count"),
    [
        ("amazon_absolute", "amazon", 2817),
        ("webcam_absolute", "webcam", 795),
        ("webcam_10_classes", "webcam", 295),
        ("dslr_dot_relative", "dslr", 498),
        ("webcam_class_relative", "webcam", 795),
    ],
)
def test_table_reader_parses_published_office31_lists(real_data, name, domain, count):
    root = real_data / "office31" / ("webcam/images" if name == "webcam_class_relative" else "")
    listing = name_integer_labels(
        read_listing(real_data / "lists" / "office31" / f"{name}.txt", ReaderOptions(root))
    )
    paths = list(map(Path, listing.paths))
    assert len(paths) == count and all(path.is_file() and path.parts[-4] == domain for path in paths)
    assert listing.labels == [path.parent.name for path in paths]


def test_table_reader_parses_published_lists_of_other_benchmarks(tmp_path, real_data):
    listings = {}
    for table_path in [*real_data.glob("lists/office_home/*.txt"), *real_data.glob("lists/other/*.txt")]:
        first = table_path.read_text().split()[0]
        save_image(tmp_path / first)
        listings[table_path.stem] = listing = read_listing(shutil.copy(table_path, tmp_path))
        assert len(listing.paths) == len(table_path.read_text().strip().splitlines())
        unlabelled = table_path.stem == "visda_test_unlabelled"
        assert name_integer_labels(listing).labels == [
            "" if unlabelled else Path(path).parent.name for path in listing.paths
        ]
    assert "contradict" in reconcile_ids([listings["Product"], listings["Product_RS"]])[1][0]


def test_labels_differing_only_in_case_are_reported(tmp_path):
    rows = [f"{save_image(tmp_path / f'{n}.png')},{label}" for n, label in enumerate(["cup", "Cup", "fork"])]
    (tmp_path / "source.csv").write_text("\n".join(["path,label", *rows]))
    task = load_directory_task(tmp_path / "source.csv", tmp_path / "0.png")
    assert task.classes == ("Cup", "cup", "fork") and "'Cup', 'cup'" in task.notes[0]


def test_column_settings_select_columns_and_unused_ones_are_reported(write_table):
    table_path = write_table(
        "a.csv", "mask,photo,kind,site\nx.png,cat/a b.png,cat,north\nx.png,cat/a b.png,cat,north\n"
    )
    assert read_listing(table_path, ReaderOptions(path_column="photo", label_column="Kind")).labels == [
        "cat",
        "cat",
    ]
    listing = read_listing(table_path, ReaderOptions(path_column="photo"))
    assert (
        listing.labels == ["", ""]
        and "'kind', 'site'" in listing.notes[0]
        and "data.label_column" in listing.notes[0]
    )


@pytest.mark.parametrize("id_format", ["{:05}", "{}", "{}.0", "{:05}.png"])
def test_image_ids_resolve_in_directory_named_after_table(tmp_path, id_format):
    expected = [str(save_image(tmp_path / "train_images" / f"{number:05}.png")) for number in (7, 80)]
    shutil.copytree(tmp_path / "train_images", tmp_path / "test_images")
    (tmp_path / "train.csv").write_text(f"id,label\n{id_format.format(7)},a\n{id_format.format(80)},b\n")
    assert read_listing(tmp_path / "train.csv").paths == expected
    with pytest.raises(DataError, match="matches several files"):
        read_listing(shutil.copy(tmp_path / "train.csv", tmp_path / "labels.csv"))


@pytest.mark.parametrize("prefix", ["/nas/night/", "/nas/night/train/", "night/", ""])
def test_missing_target_files_never_resolve_to_source_files(tmp_path, prefix):
    source = write_class_directories(tmp_path / "day" / "train", ["red", "blue"], count=1)
    (source / "blue" / "0.png").rename(source / "blue" / "1.png")
    name = f"{prefix}red/0.png" if prefix else "0"
    (source / "night.csv").write_text(f"path,label\n{name},red\n")
    with pytest.raises(DataError, match="were not found"):
        load_directory_task(source, source / "night.csv")


def test_class_ids_are_named_by_setting_or_by_directory(tmp_path):
    for name, days in [("source", ["mon", "tue"]), ("later", ["thu", "fri"])]:
        rows = [
            f"{save_image(tmp_path / day / '0.png', seed=ord(day[1]))},{number}"
            for number, day in enumerate(days, 1)
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["path,label", *rows]))
    assert load_directory_task("source.csv", "later.csv").classes == ("1", "2")
    assert "1 is mon, 2 is tue" in load_directory_task("source.csv", "thu").notes[0]
    for names in ["[none,cat,dog]", "{1:cat,2:dog}"]:
        task = load_directory_task("source.csv", "later.csv", f"data.names={names}")
        assert get_label_names(task, task.target) == list(task.classes) == ["cat", "dog"]
    with pytest.raises(DataError, match="no name for the label 2"):
        load_directory_task("source.csv", "later.csv", "data.names=[cat,dog]")
