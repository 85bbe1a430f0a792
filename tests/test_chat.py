"""Training on conversations, and talking to the result."""

import io
import json
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    TINY,
    column,
    finish,
    needs_hub,
    prose,
    refusal,
    start,
    torchrun,
    train,
    words,
)
from huggingface_hub import list_repo_tree, model_info
from huggingface_hub.errors import HfHubHTTPError
from hypothesis import given
from hypothesis import strategies as st
from test_export import greedy_completion, needs_llama_cpp
from transformers import AutoModelForCausalLM, AutoTokenizer

import eval as eval_command
import export
import nanoglu
import sample
import train as train_command
from common.messages import UserError
from configs.settings import Settings
from data.batches import Text
from data.chat.packing import STARTS, UNSCORED, Packed
from data.chat.template import Chat, for_conversations
from data.corpus import prepare
from data.published import PublishedTokenizer
from runtime.chat import encode_chat
from runtime.store.checkpoint import Checkpoint
from runtime.store.options import read_options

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
    "value parts": lambda q, a: {
        "messages": turns([{"type": "text", "value": q}, {"type": "image"}], a)
    },
    "json string": lambda q, a: {"messages": json.dumps(turns(q, a))},
    "json strings": lambda q, a: {"messages": [*map(json.dumps, turns(q, a))]},
    "preference": lambda q, a: {"prompt": q, "chosen": a, "rejected": "No."},
    "whole preference": lambda q, a: {
        "prompt": q,
        "chosen": turns(q, a),
        "rejected": turns(q, "No."),
    },
    "question": lambda q, a: {"Question": q, "Answer": a},
    "nested": lambda q, a: {"id": 3, "data": {"chat": turns(q, a)}},
}


def turns(*said):
    return [{"role": ("user", "assistant")[n % 2], "content": s} for n, s in enumerate(said)]


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    rows = [{"messages": turns(*pair)} for pair in PAIRS[:-1]]
    rows += [{"messages": turns(*one, *other)} for one in PAIRS[:4] for other in PAIRS[:4]] * 3
    return Path(write(tmp_path_factory.mktemp("talks") / "talks.jsonl", rows))


@pytest.fixture(scope="module")
def chatty(talks):
    return train(talks, talks.with_name("run"), "--steps 150 --context 64")


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_whole_conversations_and_a_loss_on_the_answers(shape):
    rows = [SHAPES[shape](*pair) for pair in [*PAIRS, ("Unanswered?", "")]]
    corpus = prepare(Settings(data=(write("a.jsonl", rows),), vocab_size=400))
    decode, read, scored = corpus.tokenizer.decode, "", []
    for tokens in corpus.train, corpus.val:
        read += decode(tokens.read(0, tokens.count))
        for inputs, targets, _ in tokens.in_order(48, 3, slice(None)):
            assert all(decode(row).startswith("user:\nWhat") for row in inputs)
            scored += targets[targets >= 0].tolist()
    assert sorted(read.split("user:\n")[1:]) == sorted(f"{q}\nassistant:\n{a}\n" for q, a in PAIRS)
    assert sorted(decode(scored).split(".")[:-1]) == sorted(a[:-1] for _, a in PAIRS)
    assert scored.count(corpus.tokenizer.eos) == len(PAIRS)
    assert "a conversation with no answer to learn (1 time)" in corpus.notes[0]


def test_an_input_a_system_message_and_plain_text_beside_them_are_kept():
    write("a.jsonl", [{"system": "Be brief", "instruction": "Add", "input": "1 2", "output": "3"}])
    Path("b.txt").write_text("Plain text. " * 900)
    corpus = prepare(Settings(data=("a.jsonl", "b.txt"), val_bytes=0))
    batches = list(corpus.train.in_order(8, 4, slice(None)))
    assert (
        corpus.tokenizer.decode(t for b in batches for t in b[1].flat if t >= 0)
        == "3" + "Plain text. " * 900
    )
    whole = corpus.tokenizer.decode(corpus.train.read(0, corpus.train.count))
    assert whole.startswith("system:\nBe brief\nuser:\nAdd\n\n1 2\nassistant:\n3\nPlain")


def assert_ids_of_transformers(name):
    ours, theirs = Checkpoint.open(name).tokenizer, AutoTokenizer.from_pretrained(name)
    chat, messages = Chat(for_conversations(ours)), turns("Hi é", " Yes🙂", "\n- so?", "-木\n")
    ids, scored, size = chat.encode_all([messages])[0]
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
    answer = tokenizer("It is hot.</s>", add_special_tokens=False).input_ids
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
    theirs, _ = greedy_completion(PAIRS[1][0], 40, "-cnv --jinja -st")
    said = AutoTokenizer.from_pretrained(chatty / "best").decode(list(theirs))
    assert said.count("It is") == 1 and said.endswith(PAIRS[1][1])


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
    assert fields["tokenizer.chat_template"].contents() == template.replace(
        "<unk>", "<|nanoglu:unk|>"
    )
    assert [fields[f"tokenizer.ggml.{n}_token_id"].contents() for n in ("eos", "eot", "eom")] == [
        1,
        9,
        0,
    ]


@pytest.mark.parametrize(
    "code",
    ["messages.__class__.__mro__", "namespace(__class__=1)", "dict.clear(messages[0]).unsafe"],
)
def test_a_template_runs_no_code(trained, code):
    base = Path(shutil.copytree(trained / "best", "base"))
    (base / "chat_template.jinja").write_text("{{ " + code + " }}")
    with pytest.raises(UserError, match="unsafe|has no attribute 'clear'"):
        nanoglu.load(base).chat("Hi")


def read(rows, name="a.jsonl"):
    """The whole text, what the loss covers, and the notes."""
    corpus = prepare(
        Settings(data=(write(name, rows) if rows else name,), vocab_size=400, val_bytes=0)
    )
    text, decode = corpus.train, corpus.tokenizer.decode
    targets = (t for batch in text.in_order(999, 1, slice(None)) for t in batch[1].flat)
    learnt = decode(t for t in targets if t >= 0)
    return decode(text.read(0, text.count)), learnt, " ".join(corpus.notes)


def test_what_is_marked_as_bad_is_not_learnt():
    messages = turns("Well?", "Go away.", "Please?", "Tea.")
    messages[1]["weight"], messages[3]["weight"] = 0, 1
    pairs = [{"prompt": "Hm?", "completion": a, "label": a == "Jam."} for a in ("Jam.", "Shoo.")]
    whole, learnt, notes = read([{"messages": messages}, *pairs])
    assert sorted(learnt.split(".")) == ["", "Jam", "Tea"] and "Go away." in whole
    assert notes == "not trained on: a row whose label is false (1 time)"


def test_tool_calls_are_learnt_and_what_they_depend_on_is_seen():
    call = {"function": {"name": "weigh", "arguments": {"grams": 3}}}
    messages = [
        *turns("How heavy?", None),
        {"role": "tool", "content": "light"},
        *turns("", "Light."),
    ]
    messages[1]["tool_calls"] = [call]
    shared = [
        ("human", "Hm?"),
        ("function_call", "count()"),
        ("observation", "two"),
        ("gpt", "Two."),
    ]
    whole, learnt, notes = read(
        [
            {"messages": messages, "tools": [{"name": "weigh", "description": "A scale."}]},
            {"conversations": [{"from": who, "value": said} for who, said in shared]},
        ]
    )
    assert all(text in learnt for text in (json.dumps(call), "Light.", "count()")) and not notes
    assert all(text in whole and text not in learnt for text in ("A scale.", "light", "two"))


def test_history_and_an_input_that_is_an_object_are_seen():
    row = {"instruction": "Sum", "input": {"a": 1}, "output": "1", "history": [["Hi", "Hello"]]}
    assert read([row])[0] == 'user:\nHi\nassistant:\nHello\nuser:\nSum\n\n{"a": 1}\nassistant:\n1\n'


def test_whatever_is_not_used_is_named_once_with_its_count():
    messages = turns([{"type": "image_url"}, {"type": "text", "text": "This?"}], "A cat.")
    messages[1] |= {"reasoning_content": "It has whiskers.", "weight": 0.5}
    notes = read([{"messages": messages, "source": "web"}] * 3 + [{"colour": "red"}])[2]
    for what in "type 'image_url'", "key 'source'", "key 'reasoning_content'", "key 'weight'":
        assert notes.count(f"{what} (3 times)") == 1
    assert "the key 'colour' (1 time)" in notes


def test_a_models_own_template_gets_whole_messages_and_a_role_that_it_drops_is_named(trained):
    template = (
        "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.thought }}{{ m.content }}"
        "{{ m.tool_calls[0].name if m.tool_calls }}</s>{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    tokenizer = Checkpoint.open(trained).tokenizer.with_files(
        {"chat_template.jinja": template.encode()}
    )
    messages = [*turns("Hm?", "So: "), {"role": "tool", "content": "two"}]
    messages[1] |= {"thought": "Think. ", "tool_calls": [{"name": "count"}]}
    corpus = prepare(
        Settings(data=(write("a.jsonl", [{"messages": messages}]),), val_bytes=0), tokenizer
    )
    assert corpus.tokenizer.decode(corpus.train.first_exchange()[1]) == "Think. So: count"
    assert corpus.notes == ["not trained on: a message of the role 'tool' (1 time)"]


@pytest.mark.parametrize("order", [1, -1])
def test_rows_of_text_and_of_conversations_are_both_kept(order):
    rows = [{"text": "Plain."}] * 2 + [{"messages": turns("Hm?", "Tea.")}] * 1000
    learnt = read(rows[::order])[1]
    assert (learnt.count("Plain."), learnt.count("Tea.")) == (2, 1000)


def test_messages_of_arrows_json_type_are_conversations():
    items = pyarrow.array([*map(json.dumps, turns("Hm?", "Tea."))], pyarrow.json_())
    inner = pyarrow.ListArray.from_arrays([0, 2], items)
    column = pyarrow.StructArray.from_arrays([inner], ["messages"])
    pyarrow.parquet.write_table(pyarrow.table({"data": column}), "a.parquet")
    assert read(None, "a.parquet")[1] == "Tea."


def test_pandas_default_json_is_refused_with_the_remedy():
    Path("a.json").write_text(json.dumps({"text": {"0": "One thing.", "1": "And another."}}))
    assert 'orient="records"' in refusal(train, "a.json", "run")


@pytest.fixture(scope="module")
def chats(trained):
    """Ours, and published tokenizers like GPT-2's and like Llama 2's, with templates to match."""
    sample_text = ["assistant:\n- a\n\n# b\n-\n \n</s>"] * 9
    byte_level, spaced = tokenizers.ByteLevelBPETokenizer(), tokenizers.SentencePieceBPETokenizer()
    found = [Chat(for_conversations(Checkpoint.open(trained).tokenizer))]
    for inner, before in (byte_level, "\n"), (spaced, " "):
        inner.train_from_iterator(
            sample_text, 300, special_tokens=["<unk>", "</s>"], show_progress=False
        )
        template = (
            "{% for m in messages %}{{ m.role + ':' + '"
            + before
            + "' + m.content }}</s>{% endfor %}"
            "{{ 'assistant:" + before.strip(" ") + "' if add_generation_prompt }}"
        )
        files = {
            "tokenizer.json": inner.to_str().encode(),
            "chat_template.jinja": template.encode(),
        }
        found.append(Chat(PublishedTokenizer(files, 1, 1)))
    return found


said = st.lists(st.sampled_from(["-", "#", "\n", " ", "a", "</s>", "<unk>"]), max_size=4)


@given(st.lists(said.map(lambda parts: "".join(parts) + "b"), min_size=6, max_size=6))
def test_every_prompt_is_a_prefix_of_the_trainings_tokens_and_text_stays_text(chats, contents):
    for chat in chats:
        ids, scored, _ = chat.encode_all([turns(*contents)])[0]
        for count in 1, 3, 5:
            prompt = chat.prompt(turns(*contents[:count]))
            assert ids[: len(prompt)] == prompt and scored[len(prompt)]
        assert [i for i, counts in zip(ids, scored, strict=True) if counts].count(1) == 3


@needs_llama_cpp
def test_an_answer_that_begins_with_a_dash_is_the_same_everywhere():
    rows = [{"messages": turns(q, f"- {a}\n- <s>so</s> it is\n- truly")} for q, a in PAIRS]
    run = train(write("a.jsonl", rows), "run", "--steps 120 --context 64 --hold-out by-position")
    question, answer = (message["content"] for message in rows[1]["messages"])
    assert nanoglu.load(run).chat(question, temperature=0) == answer
    tokenizer = AutoTokenizer.from_pretrained(run / "best")
    asked = tokenizer.apply_chat_template(
        turns(question), add_generation_prompt=True, return_tensors="pt"
    )
    ids = AutoModelForCausalLM.from_pretrained(run / "best").generate(**asked, max_new_tokens=40)
    assert tokenizer.decode(ids[0, asked.input_ids.shape[1] : -1]) == answer
    export.main(words(run, "--out a.gguf"))
    theirs, _ = greedy_completion(question, 40, "-cnv --jinja -st")
    assert list(theirs) == ids[0, :-1].tolist()


def test_a_held_out_score_does_not_depend_on_the_order_of_the_rows(chatty):
    rows = [{"messages": turns(q, "It is odd.")} for q, _ in PAIRS[:12]]
    losses = [
        eval_command.evaluate(eval_command.Flags(str(chatty), (str(write(name, order)),)))[
            "val_loss"
        ]
        for name, order in (("a.jsonl", rows), ("b.jsonl", sorted(rows, key=str)))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=5),
    st.integers(1, 40),
)
def test_each_answer_is_learnt_once_and_with_its_question_if_both_fit(lengths, context):
    flags = [UNSCORED * (n < asked) for asked, said in lengths for n in range(asked + said)]
    ids = np.arange(len(flags)) + flags + STARTS * (np.arange(len(flags)) == 0)
    with TemporaryDirectory() as folder:
        Path(folder, "a").write_bytes(np.tile(ids, 2).astype("<u4").tobytes() + bytes(16))
        rows = [
            b[:2, 0] for b in Packed(Path(folder, "a"), Text()).in_order(context, 1, slice(None))
        ]
    learnt = sorted(int(t) for _, targets in rows for t in targets if t >= 0)
    assert learnt == sorted(2 * [n for n, flag in enumerate(flags) if not flag])
    start = 0
    for asked, said in lengths:
        last = start + asked + said - 1
        assert asked + said > context + 1 or all(start in x for x, y in rows if last in y)
        start = last + 1


def test_long_questions_get_a_warning_true_epochs_and_a_context_from_size(capsys):
    rows = [{"messages": turns(prose(900, n), "Yes.")} for n in range(40)]
    train(write("a.jsonl", rows), "run", "--steps 9")
    said = capsys.readouterr().err
    needed = int(re.search(r"warning: .*--context (\d+) fits", said)[1])
    questions = json.loads(Path("run/run.json").read_text())["texts"]["training"]["documents"]
    assert f"{9 * 8 / questions:.2f} epochs" in said
    train("a.jsonl", "fits", "--steps 1 --context", needed)
    assert "do not fit" not in capsys.readouterr().err
    assert (
        read_options(words("--data a.jsonl --size 0.2M --vocab-size 400"))[0].context
        >= needed
        > 128
    )


def test_a_long_first_conversation_is_not_the_held_out_text():
    pairs = [("Tell all.", prose(20_000)), *((f"What is {n}?", f"It is {n}.") for n in range(100))]
    rows = [{"messages": turns(*pair)} for pair in pairs]
    held = prepare(Settings(data=(write("a.jsonl", rows),), vocab_size=400)).val.text
    assert held.documents > 5 and held.size < 1000


def test_a_long_chat_renders_only_a_few_prompts_for_an_answer(chatty, monkeypatch):
    tokenizer, rendered, render = Checkpoint.open(chatty).tokenizer, [], Chat.render
    monkeypatch.setattr(
        Chat, "render", lambda c, m, *a, **k: rendered.extend(m) or render(c, m, *a, **k)
    )
    ids = encode_chat(tokenizer, turns(*PAIRS[0] * 500, "And tea?"), 64, 8)
    assert 30 < len(ids) <= 56 and len(rendered) < 100
    assert tokenizer.decode(ids).endswith("And tea?\nassistant:\n")
