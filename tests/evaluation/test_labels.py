import openpyxl
import pytest
from tools import hanet, hanet_json, some_frames

from hanet.edge import HanetError
from hanet.edge.bundle.model import Classes
from hanet.edge.imaging.frames import encode_jpeg
from hanet.evaluation import LabelOptions, read_labels

CLEAN = (
    "file,label,case,area\nimg/a.jpg,ulcer,p1,0.025\nimg/b.jpg,normal,p1,\nimg/c.jpg,polyp,p2,\nimg/d.jpg,normal,p2,\n"
)
EXPECTED = [
    ("a.jpg", "lesion", "p1", 0.025),
    ("b.jpg", "normal", "p1", None),
    ("c.jpg", "other", "p2", None),
    ("d.jpg", "normal", "p2", None),
]
PICTURES = [encode_jpeg(frame) for frame in some_frames(5)]


def put(folder, *names):
    for name, picture in zip(names, PICTURES, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(picture)
    return folder


@pytest.fixture
def table(tmp_path):
    put(tmp_path, *(f"img/{name}.jpg" for name in "abcd"))

    def write(text):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "labels.csv"

    return write


def understood(path, **options):
    data = read_labels(path, LabelOptions(**options))
    return [(s.path.name, s.kind, s.case and s.case.lower(), s.area) for s in data.samples]


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("0.025", "0,025"),
    "tabs": CLEAN.replace(",", "\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "upper case": CLEAN.upper(),
    "full-width letters": CLEAN.replace("normal", "".join(chr(ord(letter) + 0xFEE0) for letter in "normal")),
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": "Labels; second reading, March\nFile:,final\n\n" + CLEAN,
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "another machine's paths": CLEAN.replace("img/", "{root}\\img\\"),
    "bare names": CLEAN.replace("img/", "").replace(".jpg", ""),
    "spaces and quotes": CLEAN.replace(",", " , ").replace("ulcer", '"ulcer"'),
    "percent": CLEAN.replace("0.025", "2.5 %"),
    "percent column": CLEAN.replace("0.025", "2.5").replace("area", "Ulcer area (%)"),
    "other names": CLEAN.replace("file,label,case", "Image Path,Finding class,Patient ID"),
    "joined files": CLEAN + CLEAN,
    "several labels in a cell": CLEAN.replace("ulcer", '"erosion; ulcer"').replace("polyp", "N/A"),
    "label studio's local files": CLEAN.replace("file,label", "image,choice").replace(
        "img/", "/data/local-files/?d=img%2F"
    ),
    "label studio's uploads": CLEAN.replace("img/", "/data/upload/12/9f3c01ab-"),
    "one-hot": (
        "file,case,area,Ulcer,Normal,Polyp\nimg/a.jpg,p1,0.025,1,0,1\nimg/b.jpg,p1,,0,1,0\n"
        "img/c.jpg,p2,,0,0,1\nimg/d.jpg,p2,,,TRUE,\n"
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(table, way, tmp_path):
    assert understood(table(SAVED[way].replace("{root}", f"C:\\data\\{tmp_path.name}"))) == EXPECTED


def test_a_workbook_is_read_from_its_first_sheet_unless_one_is_named(table, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Second Reading")
    for row in [["Title"], [], *([None, *line.split(",")] for line in CLEAN.splitlines())]:
        sheet.append([0.025 if cell == "0.025" else cell for cell in row])
    book.save(path := tmp_path / "labels.xlsx")
    assert understood(path, sheet="second reading") == EXPECTED
    assert "--sheet" in hanet("data", path, status=2).stderr
    assert "it has Sheet, Second Reading" in hanet("data", path, "--sheet", "third", status=2).stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "img/a.jpg,Normal,p1,\n", "img/a.jpg in row 2, row 6 is Normal and ulcer"),
        (CLEAN + "img/a.jpg,ulcer,p2,\n", "is p1 and p2"),
        (CLEAN.replace("ulcer", "normal"), "no ulcer frames: row 2 to row 5"),
        (CLEAN.replace("ulcer", "1").replace("normal", "0"), "--ulcer and --normal"),
        (CLEAN.replace("ulcer", "ulcer?"), "no ulcer frames"),
        (CLEAN.replace("polyp", ""), "no label for row 4"),
        (CLEAN.replace("normal,p2", "normal,"), "no case for row 5"),
        (CLEAN.replace("img/c.jpg", ""), "no file name in rows 4"),
        (CLEAN.replace("img/d", "img/gone"), "1 of 3 images are missing: row 5 (img/gone.jpg)"),
        (CLEAN.replace("img/d", "other/d"), "missing: row 5"),
        (CLEAN.replace("0.025", "2.5"), "row 2: the area is '2.5'"),
        (CLEAN.replace("0.025", "0,025"), "more cells than its header in rows 2"),
        (CLEAN.replace("polyp", '"polyp'), "quotation mark"),
        (CLEAN.replace("area", "Label"), "2 columns called"),
        (CLEAN.replace("label", "verdict").replace("ulcer", "sore"), "--label-column"),
        ("file,sore\nimg/a.jpg,1\nimg/b.jpg,0\n", "0 and 1 under 'sore'"),
        ("file,ulcer\nimg/a.jpg,1\nimg/b.jpg,\n", "no label for row 3"),
        ("file,ulcer\nimg/a.jpg,2\n", "'ulcer' must hold 0 or 1"),
        (CLEAN.partition("\n")[2], "no header"),
        (CLEAN.partition("\n")[0], "no rows"),
        ("", "it is empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(table, text, message):
    with pytest.raises(HanetError) as raised:
        read_labels(table(text)).judged()
    assert message in str(raised.value)


def test_options_name_columns_labels_cases_and_the_root(tmp_path):
    put(tmp_path / "elsewhere", "v1_1.jpg", "v2_1.jpg", "v2_2.jpg")
    (path := tmp_path / "labels.tsv").write_text("bild\tbefund\nv1_1.jpg\t1\nv2_1.jpg\t0\nv2_2.jpg\t-1\n")
    options = (
        "--file-column=Bild",
        "--label-column=befund",
        "--root",
        tmp_path / "elsewhere",
        "--case-pattern=^([^_]+)_",
    )
    described = hanet_json("data", path, *options, "--ulcer=1", "--normal=0")
    assert described["cases"] == {
        "v1": {"ulcer": 1, "normal": 0, "other": 0},
        "v2": {"ulcer": 0, "normal": 1, "other": 1},
    }
    assert described["missing"] == []
    assert "no label '7'" in hanet("data", path, *options, "--ulcer=1,7", status=2).stderr
    assert "finds no case in row 2" in hanet("data", path, *options, "--case-pattern=v2", status=2).stderr


def test_class_folders_count_other_diseases_apart_and_copies_once(tmp_path):
    put(tmp_path, "test/Ulcer/site/1.jpg", "test/NORMAL/1.jpg", "test/Polyp/N/1.jpg", "test/non-ulcer/2.jpg")
    (tmp_path / "test/Ulcer/copy.jpg").write_bytes(PICTURES[0])
    described = hanet_json("data", tmp_path)
    assert (described["counts"], len(described["duplicates"])) == ({"ulcer": 1, "normal": 1, "other": 2}, 1)
    assert {row["label"] for row in described["labels"]} == {"Ulcer", "NORMAL", "Polyp", "non-ulcer"}
    (tmp_path / "test/NORMAL/copy.jpg").write_bytes(PICTURES[0])
    assert "are the same picture, labelled" in hanet("data", tmp_path, status=2).stderr


def test_a_bare_name_in_two_folders_goes_by_its_label_or_is_refused(tmp_path):
    put(tmp_path, "ulcer/1.jpg", "normal/1.jpg")
    (path := tmp_path / "labels.csv").write_text("file,label\n1.jpg,ulcer\n1.jpg,normal\n")
    assert [sample.path.parent.name for sample in read_labels(path).judged()] == ["ulcer", "normal"]
    path.write_text("file,label\n1.jpg,polyp\n")
    assert "could be any of" in hanet("data", path, status=2).stderr


@pytest.mark.parametrize(
    ("name", "options", "counts", "cases"),
    [
        ("crohnipi/val.csv", [], (96, 161, 0), 3),
        ("crohnipi/val.csv", ["--label-column=grade"], (96, 161, 0), 3),
        ("label-layouts/kvasir-capsule/metadata.csv", [], (854, 34338, 12037), 43),
        ("label-layouts/kvasir-capsule/split_1.csv", ["--case-pattern=^[^_]+"], (582, 18485, 5025), 25),
        ("label-layouts/kvasir-capsule/labelled_images", [], (1, 1, 12), 0),
        ("label-layouts/capsule-vision-2024/validation_data.xlsx", [], (286, 12287, 3559), 0),
    ],
)
def test_the_published_layouts(real_data, name, options, counts, cases):
    described = hanet_json("data", real_data / name, *options)
    assert (tuple(described["counts"].values()), len(described["cases"])) == (counts, cases)


def test_a_missing_image_is_not_replaced_by_another_classs_or_cases(tmp_path):
    put(tmp_path, "normal/1.jpg", "p1/2.jpg")
    (path := tmp_path / "labels.csv").write_text("file,label,case\n1.jpg,ulcer,p1\n2.jpg,normal,p2\n")
    assert [sample.path for sample in read_labels(path).samples] == [None, None]


def test_a_cell_formatted_as_a_percentage_is_read_as_it_shows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["file", "label", "Area (%)"], ["a.jpg", "ulcer", 0.06], ["b.jpg", "ulcer", 6]):
        book.active.append(row)
    book.active["C2"].number_format = "0.0%"
    book.save(tmp_path / "labels.xlsx")
    assert [sample.area for sample in read_labels(tmp_path / "labels.xlsx").samples] == [0.06, 0.06]


@pytest.mark.parametrize("heading", ["true_label", "Ground Truth", "lesion type"])
@pytest.mark.parametrize("files", ["file", "Aufnahme"])
def test_a_column_with_no_usual_heading_is_found_by_what_it_holds(files, heading, tmp_path):
    rows = f"Ward 3\n{files};checked;{heading}\na.jpg;N;Ulcer\nb.jpg;Y;Normal\nc.jpg;N;Polyp\n"
    (tmp_path / "a.csv").write_text(rows)
    data = read_labels(tmp_path / "a.csv")
    assert [(sample.file, sample.kind) for sample in data.samples] == [
        ("a.jpg", "lesion"),
        ("b.jpg", "normal"),
        ("c.jpg", "other"),
    ]
    assert f"taken from the column {heading!r}" in data.notes[-1]


def test_two_columns_that_could_be_the_labels_are_an_error(tmp_path):
    (tmp_path / "a.csv").write_text("file,truth,predicted\na.jpg,ulcer,normal\nb.jpg,normal,ulcer\n")
    with pytest.raises(HanetError, match="'truth', 'predicted': choose one with --label-column"):
        read_labels(tmp_path / "a.csv")


def test_uploads_of_one_name_are_told_apart_by_label_studios_own_copies(tmp_path):
    put(tmp_path, "upload/1/0000aaaa-1.jpg", "upload/1/0000bbbb-1.jpg")
    rows = "/data/upload/1/0000aaaa-1.jpg,Ulcer\n/data/upload/1/0000bbbb-1.jpg,Normal\n"
    (path := tmp_path / "labels.csv").write_text("image,choice\n" + rows)
    assert [sample.path.name for sample in read_labels(path).judged()] == ["0000aaaa-1.jpg", "0000bbbb-1.jpg"]


def test_a_label_with_a_separator_in_its_name_stays_one_label(tmp_path):
    (path := tmp_path / "labels.csv").write_text("file,label\na.jpg,blood/clot\nb.jpg,blood\nc.jpg,N/A\n")
    named = read_labels(path, LabelOptions(ulcer=["blood/clot"]))
    assert [(each.label, each.kind) for each in named.samples] == [
        ("blood/clot", "lesion"),
        ("blood", "other"),
        ("N/A", "other"),
    ]
    classes = Classes(names=("normal", "Blood/clot"), flagged=("Blood/clot",))
    assert [sample.kind for sample in read_labels(path).for_classes(classes).samples] == ["lesion", "other", "other"]
