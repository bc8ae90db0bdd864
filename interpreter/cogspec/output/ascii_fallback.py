"""Prints a drawing, transliterated to ASCII if the encoding of standard output is not Unicode."""

import sys

_ASCII_TRANSLATION = str.maketrans(
    "─│├┤┬┴┼╭╮╯╰└●○■▲◆▼★✚✖▶◀█▉▊▋▌▍▎▏±…▂▄▆░", "-|++++++++++*o#^@v%$x><#####   ~~.:+:"
) | dict.fromkeys(range(0x2801, 0x2900), ".")


def print_drawing(text: str) -> None:
    print(text if (sys.stdout.encoding or "utf").lower().startswith("utf") else text.translate(_ASCII_TRANSLATION))
