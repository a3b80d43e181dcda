"""The paced model's tokenizer: a byte-level BPE that is made up, so that it needs no download."""

from itertools import islice, product
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvgrid.paced.pace import ANSWER_WORD
from kvgrid.paced.words import WORDS

VOCABULARY_SIZE = 49_152
END_TOKEN = "<|im_end|>"
END_TOKEN_ID = 0
ANSWER_TOKEN_ID = 258
"""The id of `ANSWER_WORD`."""
_START_TOKEN = "<|im_start|>"
_SPACE = "Ġ"
"""How a byte-level vocabulary writes a space."""
_MAX_MERGED_LETTERS = 4
_CLOSERS = '"}],'
"""Under a grammar the model picks the lowest id allowed. With these first, it closes what it has opened."""

CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] or '' }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tokenizer() -> Tokenizer:
    """Common words are one token each, and other words take one for every two or three letters."""
    other_bytes = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(_CLOSERS))
    words = [word.replace(" ", _SPACE) for word in (ANSWER_WORD, *WORDS)]
    tokens = dict.fromkeys([END_TOKEN, *_CLOSERS, *other_bytes, _START_TOKEN, *words])
    merges = []
    for head, letter in _letter_merges():
        if len(tokens) == VOCABULARY_SIZE:
            break
        tokens[head + letter] = None
        merges.append((head, letter))
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END_TOKEN, _START_TOKEN])
    return tokenizer


def _letter_merges() -> list[tuple[str, str]]:
    """BPE merges, each of which adds one letter to a shorter token."""
    merges = []
    for length in range(1, _MAX_MERGED_LETTERS + 1):
        for letters in islice(product(ascii_lowercase, repeat=length), VOCABULARY_SIZE):
            head = "".join(letters[:-1])
            merges.append((_SPACE + head, letters[-1]))
            if head:
                merges.append((head, letters[-1]))
    return merges
