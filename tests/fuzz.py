"""Seeded damage for the tests of readers."""

_ODD_VALUES = (b"-1", b"0", b"1e999", b"9" * 30, b"null", b"[]", b"{}", b'""', b"true", b"0.5", b"[[" * 600)


def mutate(content, rng):
    """One to three flips, cuts, repeats, or runs of digits replaced by something odd."""
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(content) or 1), rng.randint(1, 16)
        match rng.randrange(6):
            case 0 if content:
                content[at] ^= 1 << rng.randrange(8)
            case 1:
                content[at : at + length] = rng.randbytes(length)
            case 2:
                del content[at : at + rng.choice((1, length, len(content)))]
            case 3:
                content[at:at] = content[rng.randrange(len(content) or 1) :][:length]
            case _:
                digits = [index for index, byte in enumerate(content) if chr(byte).isdigit()]
                at = rng.choice(digits or [0])
                content[at : at + 1] = rng.choice(_ODD_VALUES)
    return bytes(content)
