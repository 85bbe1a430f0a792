"""Tokenizers and token files that were made elsewhere."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from helpers import assert_same_run, column, needs_hub, prose, refusal, resume, train

import eval as eval_command
import nanoglu
from configs.settings import Settings
from data.borrowing import borrow
from data.corpus import prepare

OTHER = "Nobody  hides the\tcafé owner's 12 boats!\n\nA heron, 木 and Zoë "


def trained_sentencepiece(**how):
    model, lines = io.BytesIO(), prose(20_000).splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=380,
        hard_vocab_limit=False,
        minloglevel=2,
        **how,
    )
    Path("spm.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture
def ids():
    """Those of some prose, by the tokenizer in bytes.json."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [prose(9000)], 330, special_tokens=["<|endoftext|>"], show_progress=False
    )
    tokenizer.enable_padding(pad_id=5, length=9)
    tokenizer.save("bytes.json")
    return np.array(tokenizer.encode(prose(12_000, 1)).ids)


def shard(name, ids, count=None):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, count or len(ids)
    Path(name).write_bytes(header.tobytes() + ids.astype("<u2").tobytes())


LLAMA_2 = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.mark.parametrize(
    "how",
    [
        {"model_type": "unigram"},
        {"model_type": "bpe"},
        {"model_type": "bpe", "byte_fallback": True, **LLAMA_2},
        {"model_type": "bpe", "user_defined_symbols": ["\n", "<sep>"], **LLAMA_2},
    ],
)
def test_a_sentencepiece_model_keeps_its_ids(how):
    original, ours = trained_sentencepiece(**how), borrow(Path("spm.model"))
    assert (ours.bos, ours.eos, ours.size) == (1, 2, original.vocab_size())
    for text in OTHER, prose(2000, 5):
        assert ours.encode(text) == original.encode(text)


@pytest.mark.parametrize("name", ["spm.model", "bytes.json", "folder"])
def test_a_checkpoint_carries_its_tokenizer_and_opens_in_transformers(text, ids, name):
    trained_sentencepiece(model_type="bpe", byte_fallback=True, **LLAMA_2)
    Path("folder").mkdir()
    shutil.copy("bytes.json", "folder/tokenizer.json")
    Path("folder/tokenizer_config.json").write_text(
        '{"auto_map": {"AutoTokenizer": ["a.B", null]}}'
    )
    expected = borrow(Path(name)).encode(OTHER)
    assert borrow(Path(name)).eos == (2 if name == "spm.model" else 0)
    moved = train(text, "run", "--steps 2 --tokenizer", name).joinpath("best").rename("moved")
    shutil.rmtree(name) if name == "folder" else Path(name).unlink()
    assert nanoglu.load(moved).generate("A heron", 3).startswith("A heron")
    assert transformers.AutoTokenizer.from_pretrained(moved)(OTHER).input_ids[1:] == expected
    assert transformers.AutoModelForCausalLM.from_pretrained(moved).config.model_type == "llama"


@needs_hub
def test_gpt2s_tokenizer_comes_from_the_hub_without_its_weights(text, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    run = train(text, "run", "--steps 1 --tokenizer openai-community/gpt2")
    tokenizer = nanoglu.load(run).tokenizer
    assert (tokenizer.encode("Hello world"), tokenizer.eos) == ([15496, 995], 50256)
    assert 1e6 < sum(path.stat().st_size for path in Path("hub").rglob("blobs/*")) < 5e6


def test_every_form_of_the_same_ids_gives_the_same_run(ids, capsys):
    for name, part in ("train", ids[:3000]), ("val", ids[3000:]):
        part.astype("<u2").tofile(f"{name}.bin")
        np.save(f"{name}.npy", part.astype(">i8"))
    shard("s-0.bin", ids[:1001])
    shard("s-1.bin", ids[1001:3000])
    shard("s-val.bin", ids[3000:])
    flags = "--tokenizer bytes.json --hold-out by-position --warmup 0 --decay 0 --eval-every 2"
    flags += " --steps"
    flat = train("train.bin", "flat", "--val-data val.bin", flags, 4)
    assert_same_run(flat, train("train.npy", "npy", "--val-data val.npy", flags, 4))
    resume(train("s-*.bin", "shards", "--val-data s-val.bin", flags, 2), "--steps 4")
    assert_same_run(flat, "shards")
    capsys.readouterr()
    eval_command.main(["flat/last", "--data", "val.npy"])
    assert f"{column(flat, 'val_bpb')[-1]:.4f}" in capsys.readouterr().out
    ids[1:3000].astype("<u2").tofile("train.bin")
    assert "has changed" in refusal(resume, flat, "--steps 5")


def test_without_val_data_the_last_tenth_is_held_out_and_its_bytes_are_counted(ids):
    np.save("a.npy", ids := ids[:3000])
    corpus = prepare(Settings(data=("a.npy",), hold_out="by-position"), borrow(Path("bytes.json")))
    assert corpus.train.read(2690, 20).tolist() == [*ids[2690:2700], *ids[:10]]
    assert corpus.val.read(0, corpus.val.count).tolist() == ids[2700:].tolist()
    text = tokenizers.Tokenizer.from_file("bytes.json").decode(ids[2701:])
    assert corpus.val.scored_bytes == len(text.encode())


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.bin", lambda n, ids: np.append(ids, 999).astype("<u2").tofile(n), "the id 999 at"),
        ("a.npy", lambda n, ids: np.save(n, -ids), "beyond the vocabulary"),
        ("a.npy", lambda n, ids: np.save(n, ids / 1), "must hold integers"),
        ("a.npy", lambda n, ids: (np.save(n, ids), open(n, "ab").truncate(999)), "damaged"),  # noqa: SIM115
        ("a.bin", lambda n, ids: shard(n, ids, len(ids) + 1), "cut off"),
        ("a.bin", lambda n, ids: Path(n).write_bytes(b"\1\0\1"), "cut off"),
        ("a.bin", lambda n, ids: ids.astype("<u4").tofile(n), "uint16"),
        ("a.bin", lambda n, ids: Path(n).touch(), "empty"),
    ],
)
def test_wrong_ids_are_refused_with_the_cause(ids, name, write, cause):
    write(name, ids)
    assert cause in refusal(train, name, "run", "--tokenizer bytes.json")
    assert "the --tokenizer that made them" in refusal(train, name, "run")
    assert not Path("run").exists()
