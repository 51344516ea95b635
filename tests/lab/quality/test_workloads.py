"""The jobs that attn8 check makes of a model's name and some inputs."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from attn8.lab.quality.workloads import Workload
from commands import attn8_command
from models import tiny_causal_lm

LINES = ["a cat", "a cat sat", "a cat sat a cat"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vocabulary = {"?": 0, "a": 3, "cat": 4, "sat": 5}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    ranking = transformers.BertConfig(**config.to_diff_dict(), num_labels=1)
    for name, model in {
        "bert": transformers.BertModel(config),
        "reranker": transformers.BertForSequenceClassification(ranking),
        "llama": tiny_causal_lm("llama"),
    }.items():
        model.save_pretrained(name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?").save_pretrained(
            name
        )
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("\n".join(LINES))
    with torch.no_grad():
        yield


def run(name, *inputs, **options):
    """The shapes of the tokens that the model gets, and the job's output."""
    job, shapes = Workload(name, list(inputs), "float32", "cpu", **options).job(), []
    embeddings = job.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    return shapes, job.run(job.model)


@pytest.mark.parametrize(
    ("given", "options", "shapes"),
    [
        ("texts/a.txt", {}, [(1, 2), (1, 3), (1, 5)]),
        ("texts/a.txt", {"batch": 2}, [(2, 3), (1, 5)]),
        ("texts/a.txt", {"lines": False}, [(1, 10)]),
        ("texts", {}, [(1, 10)]),
        ("texts", {"lines": True, "batch": 3, "length": 4}, [(3, 4)]),
        ("a cat", {"batch": 4}, [(4, 2)]),
    ],
)
def test_texts_and_batches(given, options, shapes):
    assert run("bert", given, **options)[0] == shapes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lines_as_people_save_them(encoding):
    Path("b.TXT").write_bytes("\r\n\r\n".join(["", *LINES, " "]).encode(encoding))
    assert run("bert", "b.TXT")[0] == run("bert", "texts/a.txt")[0]


def test_a_sentence_transformer_runs_at_its_own_length_and_is_pooled():
    Path("bert/sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 7}))
    Path("bert/1_Pooling").mkdir()
    Path("bert/1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    shapes, out = run("bert", "texts")
    assert (shapes, out.shape) == ([(1, 7)], (1, 32))


def test_a_language_model_generates_and_later_runs_follow_its_text():
    assert run("llama", "a cat", generate=3)[0] == [(1, 2), (1, 1), (1, 1)]
    assert run("llama", "a cat", generate=0)[0] == [(1, 2)]
    job, fed = Workload("llama", LINES, "float32", "cpu", batch=3, generate=4).job(), []
    embeddings = job.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: fed.append(args[0].tolist()))
    want = job.run(job.model)
    job.model.lm_head.weight.neg_()
    assert (job.run(job.model).argmax(-1) != want.argmax(-1)).all()
    assert fed[:4] == fed[4:]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bert --generate 4", "--generate means nothing"),
        ("--model llama --steps 4", "--steps means nothing"),
        (
            "bert texts/b.txt texts/c.txt",
            "b.txt is not UTF-8 text (byte 3); save it as UTF-8; 'texts/c.txt' holds",
        ),
        ("", "name a model"),
    ],
)
def test_what_cannot_be_honoured_is_refused(capsys, command, message):
    Path("texts/b.txt").write_bytes(b"caf\xe9 au lait")
    Path("texts/c.txt").write_text(" ")
    assert attn8_command("check", *command.split(), "--no-lines") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.tsv", "query\ttext\tlabel\na cat\ta cat sat\t1\n"),
        ("p.csv", "My pairs\nLabel;Passage;Query\n\n1;a cat sat;a cat\n"),
        ("p.jsonl", '{"question": "a cat", "answer": "a cat sat", "label": 1}'),
    ],
)
def test_a_cross_encoder_gets_pairs_and_no_column_is_dropped_silently(name, text):
    Path(name).write_text(text)
    assert run("reranker", name)[0] == [(1, 5)]
    (work := Workload("reranker", [name], "float32", "cpu")).job()
    assert f"These columns of {name} are left out: label." in work.notes


def test_an_encoder_is_told_of_the_query_that_it_does_not_get():
    Path("p.csv").write_text("query,text\na cat,a cat sat\n")
    (work := Workload("bert", ["p.csv"], "float32", "cpu")).job()
    assert "These columns of p.csv are left out: query." in work.notes
    with pytest.raises(ValueError, match="pairs and others single"):
        run("reranker", "p.csv", "a cat")


@pytest.mark.pretrained
def test_whisper_gets_the_beams_of_its_pipeline():
    def beams_of(model, transcribe):
        sizes, decoder = [], model.get_decoder()
        decoder.layers[0].register_forward_hook(lambda _, args, __: sizes.append(len(args[0])))
        transcribe()
        return max(sizes)

    job = Workload("openai/whisper-tiny", [], "float32", "cpu").job()
    listen = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    wanted = beams_of(listen.model, lambda: listen(torch.zeros(8000).numpy(), max_new_tokens=2))
    assert beams_of(job.model, lambda: job.run(job.model)) == wanted > 1
