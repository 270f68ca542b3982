"""An answer's text, as its tokens come."""

import pytest

from legato.data.detokenizing import Detokenizer
from tests import language


@pytest.mark.parametrize(
    ("before", "tokens", "pieces"),
    [
        ("", "▁b <0xC3> <0xA9> ▁b", ["b", "", "é", " b", ""]),
        ("a", "EOS ▁b EOS ▁b", ["", " b", "", " b", ""]),
        ("", "<0xC3> <0xA9> <0xC3> a b", ["", "é", "", "\ufffda", "b", ""]),
        ("a <0xC3>", "a", ["a", ""]),
        ("", "<0xC3> <0xA9> a <0xC3>", ["", "é", "a", "", ""]),
    ],
    ids=["whole", "special", "stray byte", "stray byte in the prompt", "cut off"],
)
def test_only_whole_characters_come_and_each_comes_once(before, tokens, pieces):
    tokenizer = language.spelling_tokenizer()
    stream = Detokenizer(tokenizer, list(map(tokenizer.token_to_id, before.split())))
    added = [stream.add(tokenizer.token_to_id(name)) for name in tokens.split()]
    assert [*added, stream.rest()] == pieces
