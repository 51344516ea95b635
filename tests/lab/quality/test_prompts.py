import pytest

from attn8.lab.quality.prompts import load_prompts

WANT = ["a red, round café", 'a sign saying "open"']


@pytest.mark.parametrize(
    "saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", 'a red, round café\n\n a sign saying "open" \n'),
        ("p.csv", 'Prompts,Category\n"a red, round café",x\n,\n"a sign saying ""open""",y\n'),
        ("p.CSV", 'Prompts\n\nid; Prompt\n1;a red, round café\n2;"a sign saying ""open"""'),
        ("p.txt", '```text\na red, round café\na sign saying "open"\n```\n'),
        ("p.csv", 'prompt\na red, round café\n"a sign saying ""open"""\n'),
        ("p.json", '[\n{"Prompt": "a red, round café"}, null, "",\n"a sign saying \\"open\\""]'),
        ("p.csv", 'Prompts,\n,\nid,text\n1,"a red, round café"\n2,\n3,"a sign saying ""open"""'),
        ("p.csv", 'id;prompt\n1;a red, round café\n\ufeffPrompt;id\na sign saying "open";2'),
        ("p.jsonl", '{"id": 1, "prompt": "a red, round café"}\n\n"a sign saying \\"open\\""\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, saved):
    (tmp_path / name).write_text(text, **{"encoding": "utf-8", **saved})
    assert load_prompts(str(tmp_path / name)) == WANT


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "a cat,1\na dog,2\n", "no column"),
        ("p.csv", "prompt,id\na big, red cat,1\n", "line 2 has 3 cells"),
        ("p.csv", 'prompt,id\n"a cat,1\na dog,2\n', "quote"),
        ("p.jsonl", '"ok"\n{"name": "x"}\n', "line 2"),
        ("p.txt", "\n \n", "no prompt"),
        ("p.csv", "prompt\nposter, text, bold\n", "line 2 may be the header or a prompt"),
        ("p.csv", "a fox\nposter, text, bold\na cat, hat, red\n", "line 2 may be"),
        ("p.tsv", "idea\tnegative\na fox\tblurry, text, ugly\n", "line 2 may be"),
        ("p.json", '["ok", 3]', "item 2"),
        pytest.param("p.json", "[" * 5000 + "]" * 5000, "nested", id="very deep"),
        pytest.param("p.jsonl", '{"a":' * 200 + "1" + "}" * 200, "nested", id="deep"),
        ("p.xlsx", "", "neither"),
    ],
)
def test_ambiguous_files_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        load_prompts(str(tmp_path / name))


@pytest.mark.parametrize(
    "text",
    [
        "prompt\tnegative\na fox\tblurry, text, ugly\nposter, text, bold\tugly\n",
        "text;negative\na fox;blurry, caption, ugly\nposter, text, bold;\n",
        "prompt\na fox\nposter, text, bold\n",
    ],
)
def test_a_row_that_holds_a_columns_name_is_data(tmp_path, text):
    (tmp_path / "p.csv").write_text(text)
    assert load_prompts(str(tmp_path / "p.csv")) == ["a fox", "poster, text, bold"]
