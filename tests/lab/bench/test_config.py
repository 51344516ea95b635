import pytest

from attn8.lab.bench.config import load_config

SWEEP = """
tests = ["auto", "int16"]

[kernel]
shape = ["1,4,64,64,8", [1, 6, 64, 64, 8]]
kv_heads = [2, 4]
"""


@pytest.fixture
def load(tmp_path):
    def from_text(text, **options):
        (tmp_path / "sweep.toml").write_text(text, **options)
        return load_config(tmp_path / "sweep.toml")

    return from_text


@pytest.mark.parametrize(
    "options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}]
)
def test_lists_are_crossed_and_invalid_combinations_explained(load, options):
    reasons = [case.why_invalid() for case in load(SWEEP, **options).cases()]
    assert reasons == [None, None, None, "4 key heads do not divide 6 heads"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("kv_heads", "kv_head", "unknown key 'kv_head'; did you mean 'kv_heads'"),
        ("tests", "test", "did you mean 'tests'"),
        ("int16", "int61", "unknown arm 'int61'"),
        ("1,4,64,64,8", "1,4,64", "five positive integers"),
        ("1,4,64,64,8", "1000,1000,100000,100000,64", "the limit is"),
        ("[2, 4]", str(list(range(1, 600))), "1,198 cases; the limit"),
        ("[2, 4]", "[]", "drop its whole table"),
        pytest.param("[2, 4]", "[" * 5000 + "]" * 5000, "nested", id="deep lists"),
        pytest.param("kv_heads", "a." * 2000 + "b", "nested", id="deep keys"),
        ("[2, 4]", "0", "kv_heads = 0"),
        ("[kernel]", "version = 2\n[kernel]", "version = 2"),
        ("[kernel]", "[kernel", "line 4"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(load, old, new, message):
    with pytest.raises(ValueError, match=message):
        load(SWEEP.replace(old, new))


def test_names_are_read_in_any_letter_case_but_paths_keep_theirs(load):
    config = load('baseline = "SDPA@/Env/python"\ntests = "Int8"\n[kernel]\npreset = "ViT"')
    assert (config.arms, config.cases()[0].preset) == (["sdpa@/Env/python", "int8"], "vit")
