import json
from functools import cache

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import Template
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from kvgrid.engine.render import piece_tokenizer
from kvgrid.engine.render.piece_tokenizer import PieceTokenizer
from kvgrid.engine.token_cache import TokenCache
from tests.models import CHAT_TEMPLATE, TOKENIZER_REPO

MARKS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<s>", "</s>", "<mask>", "[SEP]", "[CLS]", "<extra_id_1>"]
AWKWARD = [
    AddedToken("<a>", normalized=False, rstrip=True),
    AddedToken("<b>", normalized=False, lstrip=True),
    AddedToken("<c>", normalized=False, single_word=True),
    AddedToken("<d>", normalized=False),
    AddedToken("x<d", normalized=False),
    AddedToken("<e>", normalized=False),
    AddedToken("y<e>y", normalized=False),
    AddedToken("<f>", normalized=True),
    AddedToken("<g>", normalized=False),
    AddedToken("<g>>", normalized=False, lstrip=True),
    AddedToken("word", normalized=False, single_word=True),
]
TEMPLATES = [
    Template(CHAT_TEMPLATE),
    Template("<s>{% for m in messages %}[INST] {{ m.content | trim }} [/INST] {{ m.role }} </s>{% endfor %}"),
    # This one rewrites the past, as those of reasoning models do.
    Template("[CLS]{% for m in messages %}{{ m.content if loop.last else m.content[1:] }}[SEP]<a>{% endfor %}"),
    Template("{% for m in messages %}{{ m.content }}{% endfor %}"),
]
FRAGMENTS = [*MARKS, *(token.content for token in AWKWARD), *" \n\txy<>|1é\u0301中", "  ", "Hello", "<|im_", "'s"]
contents = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=8).map("".join)


@cache
def load(repository, variant=None):
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    if variant:
        tokenizer.add_tokens(AWKWARD)
    if variant == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer, PieceTokenizer.of(tokenizer)


@pytest.mark.parametrize(
    "kind",
    [
        (TOKENIZER_REPO,),
        (TOKENIZER_REPO, "awkward"),
        ("FacebookAI/roberta-base", "awkward"),
        ("google-bert/bert-base-uncased",),
        ("google-t5/t5-small",),
        ("google-t5/t5-small", "first"),
    ],
    ids=" ".join,
)
def test_every_turn_has_the_ids_of_a_full_tokenisation(kind, monkeypatch):
    monkeypatch.setattr(piece_tokenizer, "_MIN_PIECE_CHARACTERS", 1)
    whole, by_pieces = load(*kind)
    memo = TokenCache(1 << 16).memo("tenant")

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.lists(contents, min_size=1, max_size=5))
    def check(turns):
        for template in TEMPLATES:
            for end in range(1, len(turns) + 1):
                messages = [{"role": "user", "content": content} for content in turns[:end]]
                text = template.render(messages=messages, add_generation_prompt=True)
                assert by_pieces.encode(text, memo) == whole.encode(text, add_special_tokens=False).ids

    check()


def test_it_cuts_only_at_tokens_that_nothing_before_them_can_change():
    markers = piece_tokenizer._markers(json.loads(load(TOKENIZER_REPO, "awkward")[0].to_str())["added_tokens"])
    assert {token.content for token in AWKWARD} & set(markers) == {"<a>"}
    assert "<|im_start|>" in markers


def test_a_tokenizer_that_is_random_or_has_no_added_token_is_left_whole():
    described = json.loads(load(TOKENIZER_REPO)[0].to_str())
    for change in ({"added_tokens": []}, {"model": described["model"] | {"dropout": 0.1}}):
        assert PieceTokenizer.of(Tokenizer.from_str(json.dumps(described | change))) is None


def test_a_follow_up_tokenises_its_end_alone_and_only_for_the_same_tenant(monkeypatch):
    _, by_pieces = load(TOKENIZER_REPO)
    memos = TokenCache(1 << 20)
    work = []
    encode = by_pieces._tokenizer.encode_batch_fast

    class Counting:
        def encode_batch_fast(self, texts, **options):
            work.append(sum(map(len, texts)))
            return encode(texts, **options)

    monkeypatch.setattr(by_pieces, "_tokenizer", Counting())
    turns = [f"<|im_start|>{number:03} {'words ' * 200}" for number in range(21)]
    for tenant, salt, count in (("a", 1, 20), ("a", 1, 21), ("b", 1, 21), ("a", 2, 21)):
        by_pieces.encode("".join(turns[:count]), memos.memo(tenant, salt))
    assert work == [len(turns[0]) * count for count in (20, 1, 21, 21)]


def test_one_tenant_cannot_flush_anothers_entries():
    memos = TokenCache(10_000)
    quiet = memos.memo("quiet")
    busy = memos.memo("busy")
    quiet.put(b"key", b"value")
    keys = [busy.key(b"", b"%d" % number) for number in range(100)]
    for key in keys:
        busy.put(key, bytes(700))
    busy.put(b"too large", bytes(20_000))
    assert (quiet.get(b"key"), sum(busy.get(key) is not None for key in keys)) == (b"value", 10)
