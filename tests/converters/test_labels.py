import json
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastload import FastloadError
from fastload.converters.labels.listing import Listing
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.labels.plan import GivenTables, make_samples
from fastload.converters.labels.tables import Table
from fastload.converters.messages import describe
from fastload.converters.source import Details, Item

NAMES = ["2023/a.jpg", "2023/my b.jpg", "2024/café.JPG"]
EXPECTED = dict(zip(NAMES, ["tabby cat", "dog", "été"], strict=True))
CLEAN = "path,label\n2023/a.jpg,tabby cat\n2023/my b.jpg,dog\n2024/café.JPG,été\n"


def labelled(tmp_path, content, names=NAMES, encoding=None, **options):
    (file := tmp_path / "labels").write_bytes(content if isinstance(content, bytes) else content.encode())
    listing = Listing(Mock(), "a folder", Details(), list(map(Item, names)), is_tree=True)
    source = make_samples(listing, LayoutOptions(file, **options), GivenTables(Table.on_disk(file, tmp_path, encoding)))
    return {item.name: item.label for item in source.splits["train"]}, source


VARIANTS = {
    "clean": CLEAN,
    **{f"separator {separator!r}": CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ", " ")},
    **{encoding: CLEAN.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16")},
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-16-le", "utf-16-be")},
    "no heading": CLEAN.partition("\n")[2],
    "title rows": "My labels, 2026\n,\n" + CLEAN.replace("path,label", "File Name,CLASS") + ",\n",
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "windows paths": CLEAN.replace("\n20", "\nC:\\Users\\me\\20").replace("/", "\\"),
    "bare names": "id,label\nA,tabby cat\nmy b,dog\ncafe\u0301,e\u0301te\u0301\n",
    "other columns": ',label,path,note\n0,tabby cat,./2023/a.jpg,"x,y"\n1,dog,2023/my b.jpg,\n2,été,2024/café.JPG,z\n',
    "odd spaces": CLEAN.replace("tabby cat", "tabby\xa0cat\0"),
    "json array": json.dumps([{"path": name, "label": label} for name, label in EXPECTED.items()], indent=1),
    "json lines": "\n".join(f'{{"file_name": "{name}", "Label": "{label}"}}' for name, label in EXPECTED.items()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_form_equals_the_clean_file(tmp_path, name):
    labels, source = labelled(tmp_path, VARIANTS[name])
    assert (labels, source.classes) == (EXPECTED, ["dog", "tabby cat", "été"])
    assert source.notes == []


def test_a_named_encoding_gives_way_to_a_byte_order_mark(tmp_path):
    text, names = "a.jpg,кошка\nb.jpg,dog\n", ["a.jpg", "b.jpg"]
    assert "кошка" in labelled(tmp_path, text.encode("utf-8-sig"), names, "cp1251")[1].classes


@pytest.mark.parametrize(("encoding", "label"), [("cp1252", "été"), ("cp1251", "кошка"), ("shift_jis", "ねこ")])
def test_another_encoding_is_refused_and_can_be_named(tmp_path, encoding, label):
    content = f"a.jpg,{label}\nb.jpg,dog\n".encode(encoding)
    with pytest.raises(FastloadError, match=r"line 1 is not Unicode.*--labels-encoding"):
        labelled(tmp_path, content, ["a.jpg", "b.jpg"])
    labels, source = labelled(tmp_path, content, ["a.jpg", "b.jpg"], encoding)
    assert (labels["a.jpg"], source.notes) == (label, [])
    with pytest.raises(FastloadError, match="line 1 is not utf-8"):
        labelled(tmp_path, content, ["a.jpg", "b.jpg"], "utf-8")


def test_numbers_stay_class_numbers(tmp_path):
    labels, source = labelled(tmp_path, "a.jpg,1.0E+01\nmy b.jpg,2.0\ncafé.JPG,-1\n")
    assert [label and source.classes.index(label) for label in labels.values()] == [10, 2, None]


def test_labels_that_look_alike_are_named(tmp_path):
    assert "'dog' (line 3) and 'Dog.' (line 4)" in labelled(tmp_path, CLEAN.replace("été", "Dog."))[1].notes[0]


def test_row_numbers_are_not_taken_for_numbered_files(tmp_path):
    names = ["0.jpg", "1.jpg"]
    assert labelled(tmp_path, ",file,label\n0,1.jpg,cat\n1,0.jpg,dog\n", names)[0] == {"0.jpg": "dog", "1.jpg": "cat"}
    assert labelled(tmp_path, ",id,label\n0,1,cat\n1,0,dog\n", names)[0] == {"0.jpg": "dog", "1.jpg": "cat"}
    with pytest.raises(FastloadError, match="could both name the images"):
        labelled(tmp_path, "0,1,cat\n1,0,dog\n", names)


def test_rows_and_images_without_a_partner_are_reported(tmp_path):
    labels, source = labelled(tmp_path, CLEAN.replace("2023/a.jpg", "2025/a.jpg"))
    assert labels == EXPECTED | {"2023/a.jpg": None}
    assert "line 2 (2025/a.jpg)" in source.notes[0]
    assert "gets the label -1: 2023/a.jpg" in describe(source, "in", True)[-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,colour,shape\n2023/a.jpg,red,round\n", "'colour', 'shape' could hold the labels"),
        (CLEAN + "2023/a.jpg,dog\n", "line 5: 2023/a.jpg is labelled both"),
        ("a.jpg,cat\n", "line 1: 'a.jpg' fits several images"),
        (CLEAN.replace("tabby cat", "cat, tabby"), "line 2 has more cells"),
        (CLEAN.replace("dog", '"dog'), "Close its quotes"),
        ("2023/a.jpg;1\nmy b.jpg;1.000\ncafé.JPG;2\n", "line 2: '1.000' is not a class number"),
        ("x.jpg,cat\n", "has an image's path"),
        ('{"path": "2023/a.jpg", "label": 1}\n{"path"\n', "line 2 is not a JSON object"),
        (b"PK\x03\x04", "Save the table as CSV"),
    ],
)
def test_ambiguity_is_named(tmp_path, content, message):
    with pytest.raises(FastloadError, match=message):
        labelled(tmp_path, content, [*NAMES, "2024/a.jpg"])


@settings(max_examples=400)
@given(
    st.sampled_from(list(VARIANTS)),
    st.integers(0, 90),
    st.integers(0, 12),
    st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b"\0"]),
)
def test_damage_gives_labels_or_a_clear_error(tmp_path_factory, name, start, length, inserted):
    content = VARIANTS[name] if isinstance(VARIANTS[name], bytes) else VARIANTS[name].encode()
    try:
        labels, source = labelled(
            tmp_path_factory.getbasetemp(), content[:start] + inserted + content[start + length :]
        )
    except FastloadError as error:
        assert "labels" in str(error)
    else:
        assert set(labels.values()) - {None} <= set(source.classes)
        assert not any(labels[name] == EXPECTED[other] for name in NAMES for other in NAMES if other != name)
