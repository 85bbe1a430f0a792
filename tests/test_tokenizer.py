import random

import pytest
from helpers import prose
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from data.tokenizer import OwnTokenizer

AWKWARD = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\0",
    "▁",
    "▅",
    "</s>",
    "<unk>",
    "<0x41>",
    "é",
    "🙂",
    "\ufeff",
]
texts = st.lists(
    st.sampled_from([*AWKWARD, "The miller", " hides", "====", "    "]) | st.text(max_size=5)
).map("".join)


@pytest.fixture(scope="module")
def tokenizer():
    code = "".join(" " * (i % 13) + "x = 1\n" + "=" * (i % 9) + "\n" for i in range(200))
    return OwnTokenizer.train([prose(3000), code], 420)


@pytest.fixture(scope="module")
def theirs(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    for name, content in tokenizer.files.items():
        (folder / name).write_bytes(content)
    return AutoTokenizer.from_pretrained(folder)


def decode(tokenizer, ids):
    return "".join(map(tokenizer.decoder(), ids))


@given(texts)
@example("".join(AWKWARD))
def test_any_text_round_trips_when_decoded_token_by_token(tokenizer, text):
    assert decode(tokenizer, tokenizer.encode(text)) == text
    assert list(tokenizer.encode_passages([text])[0]) == tokenizer.encode(text)
    assert tokenizer.eos not in tokenizer.encode(text)


@given(texts)
@example("".join(AWKWARD))
def test_transformers_gives_the_same_ids_and_text(tokenizer, theirs, text):
    assert theirs(text).input_ids == tokenizer.encode(text)
    assert theirs.decode(tokenizer.encode(text)) == text


def test_runs_of_one_character_split_as_in_transformers(tokenizer, theirs):
    for text in (f"x{character * n}x" for character in " =" for n in range(60)):
        assert theirs(text).input_ids == tokenizer.encode(text)


@pytest.mark.parametrize("sample", ["ann\nbob\n" * 50, "\n\n\n", "\0\t▅▁", "a"])
def test_spaces_survive_a_training_text_without_any(sample):
    tokenizer = OwnTokenizer.train([sample], 4096)
    assert decode(tokenizer, tokenizer.encode(" a  b▁")) == " a  b▁"


def test_a_large_alphabet_grows_a_small_vocabulary():
    alphabet = [chr(0x4E00 + i) for i in range(3000)]
    sample = ["".join(random.Random(i).choices(alphabet, k=1000)) for i in range(30)]
    tokenizer = OwnTokenizer.train(sample, 1024)
    assert tokenizer.size > 3000
    assert len(tokenizer.encode(sample[0])) <= 1010
    assert decode(tokenizer, tokenizer.encode(sample[0])) == sample[0]
