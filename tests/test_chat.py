"""Training on conversations, and talking to the result."""

import io
import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, TINY, column, finish, needs_hub, refusal, start, torchrun, train, words
from huggingface_hub import list_repo_tree, model_info
from huggingface_hub.errors import HfHubHTTPError
from test_export import llama_cpp, needs_llama_cpp
from transformers import AutoModelForCausalLM, AutoTokenizer

import eval as eval_command
import export
import nanoglu
import sample
import train as train_command
from data.chat.template import Chat, for_conversations
from data.corpus import DataSettings, prepare
from data.messages import UserError
from runtime.store.checkpoint import Checkpoint

COLOURS = {"sky": "blue", "grass": "green and wet", "café": "brown 🙂", "coal": "very black"}
PAIRS = [
    (f"What is the {thing} like?", f"It is {colour}.") for thing, colour in COLOURS.items()
] * 30
SHAPES = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "parts": lambda q, a: {"Messages": turns([{"type": "text", "text": q}], a), "prompt": q},
    "sharegpt": lambda q, a: {
        "id": "identity_1",
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}],
    },
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "question": lambda q, a: {"Question": q, "Answer": a},
    "nested": lambda q, a: {"id": 3, "data": {"chat": turns(q, a)}},
}


def turns(*said):
    return [{"role": ("user", "assistant")[n % 2], "content": s} for n, s in enumerate(said)]


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    rows = [{"messages": turns(*pair)} for pair in PAIRS[:-1]]
    rows += [{"messages": turns(*one, *other)} for one in PAIRS[:4] for other in PAIRS[:4]] * 3
    return write(tmp_path_factory.mktemp("talks") / "talks.jsonl", rows)


@pytest.fixture(scope="module")
def chatty(talks):
    return train(talks, talks.with_name("run"), "--steps 150 --context 64")


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_whole_conversations_and_a_loss_on_the_answers(shape):
    rows = [SHAPES[shape](*pair) for pair in [*PAIRS, ("Unanswered?", "")]]
    corpus = prepare(DataSettings(write("a.jsonl", rows), vocab_size=400))
    decode, read, scored = corpus.tokenizer.decode, "", []
    for tokens in corpus.train, corpus.val:
        read += decode(tokens.read(0, tokens.count))
        for inputs, targets in tokens.all_examples(48, 3, slice(None)):
            assert all(decode(row).startswith("user:\nWhat") for row in inputs)
            scored += targets[targets >= 0].tolist()
    assert sorted(read.split("user:\n")[1:]) == sorted(f"{q}\nassistant:\n{a}\n" for q, a in PAIRS)
    assert sorted(decode(scored).split(".")[:-1]) == sorted(a[:-1] for _, a in PAIRS)
    assert scored.count(corpus.tokenizer.eos) == len(PAIRS)
    assert "1 conversation with no answer" in corpus.notes[0]


def test_an_input_a_system_message_and_plain_text_beside_them_are_kept():
    write("a.jsonl", [{"system": "Be brief", "instruction": "Add", "input": "1 2", "output": "3"}])
    Path("b.txt").write_text("Plain text. " * 900)
    corpus = prepare(DataSettings(("a.jsonl", "b.txt"), val_bytes=0))
    batches = list(corpus.train.all_examples(8, 4, slice(None)))
    assert (
        corpus.tokenizer.decode(t for b in batches for t in b[1].flat if t >= 0)
        == "3" + "Plain text. " * 900
    )
    whole = corpus.tokenizer.decode(corpus.train.read(0, corpus.train.count))
    assert whole.startswith("system:\nBe brief\nuser:\nAdd\n\n1 2\nassistant:\n3\nPlain")


def assert_ids_of_transformers(name):
    ours, theirs = Checkpoint.open(name).tokenizer, AutoTokenizer.from_pretrained(name)
    chat, messages = Chat(for_conversations(ours)), turns("Hi </s> é", " Yes🙂", "\n- so?", "-木\n")
    ids, scored, size = chat.encode(messages)
    assert ids == theirs.apply_chat_template(messages).input_ids
    asking = theirs.apply_chat_template(messages[:3], add_generation_prompt=True)
    assert chat.prompt(messages[:3]) == asking.input_ids
    answers = theirs.decode([i for i, counts in zip(ids, scored, strict=True) if counts])
    assert answers.lstrip("\n") == f" Yes🙂{theirs.eos_token}-木\n{theirs.eos_token}" and size == 13


def test_our_ids_are_those_of_apply_chat_template(chatty):
    assert_ids_of_transformers(chatty / "best")


@needs_hub
def test_so_are_they_with_smollm2s_own_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        list(list_repo_tree(name, revision=model_info(name).sha, recursive=True))
    except HfHubHTTPError as error:
        if error.response.status_code not in (403, 404):
            raise
        pytest.skip(f"this mirror of the Hub does not offer {name}")
    assert_ids_of_transformers(name)


@torch.no_grad()
def test_the_held_out_loss_is_that_of_the_answer_alone(chatty, capsys):
    write("one.jsonl", [{"prompt": "What is tea like?", "completion": "It is hot."}])
    eval_command.main(words(chatty, "--data one.jsonl --json"))
    tokenizer = AutoTokenizer.from_pretrained(chatty / "best")
    asked = tokenizer.apply_chat_template(turns("What is tea like?"), add_generation_prompt=True)
    answer = tokenizer("It is hot.</s>").input_ids
    model = AutoModelForCausalLM.from_pretrained(chatty / "best")
    logits = model(torch.tensor([asked.input_ids + answer])).logits[0, -len(answer) - 1 : -1]
    result = json.loads(capsys.readouterr().out)
    assert result["val_loss"] == pytest.approx(
        F.cross_entropy(logits, torch.tensor(answer)).item(), 1e-4
    )
    assert (result["tokens"], result["bytes"]) == (len(answer), len("It is hot."))


@pytest.mark.slow
def test_the_loss_does_not_depend_on_micro_batches_or_processes(talks):
    flags = "--steps 6 --optimizer adamw"
    one = train(talks, "one", flags)
    train(talks, "parts", flags, "--micro-batch-size 1")
    finish(start(torchrun(), ROOT / "train.py", TINY, "--data", talks, flags, "--out two"))
    for name in "train_loss", "val_loss", "grad_norm":
        for other in "parts", "two":
            assert column(other, name) == pytest.approx(column(one, name), rel=1e-4)


def test_it_answers_turn_after_turn_and_stops_each_time(chatty, trained, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{q}\r\n\n" for q, _ in PAIRS[:7])))
    sample.main(words(chatty, "--chat --temperature 0"))
    assert capsys.readouterr().out.splitlines() == [answer for _, answer in PAIRS[:7]]
    assert nanoglu.load(chatty).chat(PAIRS[2][0], temperature=0) == PAIRS[2][1]
    assert "no chat template" in refusal(sample.main, words(trained, "--chat"))


@needs_llama_cpp
def test_llama_cpp_chats_with_the_exported_file(chatty):
    export.main(words(chatty, "--out a.gguf"))
    said = llama_cpp("llama-completion", PAIRS[1][0], "-cnv --jinja -st --temp 0 -t 1 -n 40")
    assert said.count("It is") == 1 and PAIRS[1][1] in said


def test_fine_tuning_keeps_the_template_and_every_end_token(trained, talks, capsys):
    base = Path(shutil.copytree(trained / "best", "base"))
    template = (
        "{% for m in messages %}[{{ m.role }}] {% generation %}{{ m.content | trim }}"
        "{% endgeneration %}<unk>{% endfor %}{{ '[assistant] ' if add_generation_prompt }}"
    )
    (base / "chat_template.jinja").write_text(template)
    (base / "generation_config.json").write_text('{"eos_token_id": [1, 9], "top_k": 7}')
    train_command.main(words("--init-from base --steps 1 --out run --data", talks))
    assert "[user] What is" in capsys.readouterr().err
    stored = AutoModelForCausalLM.from_pretrained("run/best").generation_config
    assert (stored.eos_token_id, stored.top_k) == ([1, 9, 0], 7)
    export.main(words("run --out a.gguf"))
    fields = gguf.GGUFReader("a.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == template
    assert [fields[f"tokenizer.ggml.{n}_token_id"].contents() for n in ("eos", "eot", "eom")] == [
        1,
        9,
        0,
    ]


def test_a_template_runs_no_code(trained):
    base = Path(shutil.copytree(trained / "best", "base"))
    (base / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(UserError, match="unsafe"):
        nanoglu.load(base).chat("Hi")
