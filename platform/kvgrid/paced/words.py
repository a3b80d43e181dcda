"""The words of made-up text."""

_WORD_LIST = """
the of and to in is that for it as was with be by on not he this are or his from at which but have an had they you
were their one all we can her has there been if more when will would who so no she other its may these what them than
some him time into only do my now over such our man me even most made after also did many before must through back
years where much your way well down should because each just those people how too little state good very make world
still own see men work long get here between both life being under never day same another know while last
"""
WORDS = [f" {word}" for word in _WORD_LIST.split()]
"""Each is one token to the usual tokenizers, and to the paced model's."""
