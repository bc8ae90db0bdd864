"""The REPL in a real pseudo-terminal, read through a terminal emulator."""

import os
import sys
import time

import pexpect
import pyte
import pytest

import cogspec

UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"


class Terminal:
    def __init__(self, directory):
        environment = {"HOME": str(directory), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1"}
        self.process = pexpect.spawn(
            sys.executable, ["-m", "cogspec"], cwd=directory, env=os.environ | environment, dimensions=(100, 80)
        )
        self.screen = pyte.Screen(80, 100)
        self._stream = pyte.ByteStream(self.screen)
        self.send_keys("", "cog>")

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def send_keys(self, keys, expected_suffix):
        """Send `keys`, and wait until the screen ends with `expected_suffix`."""
        self.process.send(keys)
        deadline = time.monotonic() + 30
        while not self.text.endswith(expected_suffix):
            assert time.monotonic() < deadline, self.text
            try:
                self._stream.feed(self.process.read_nonblocking(65536, timeout=0.1))
            except pexpect.TIMEOUT:
                continue

    def enter_line(self, line, *expected_lines):
        self.send_keys(f"{line}\r", "\n".join([*(expected_lines or [line]), "cog>"]))


@pytest.fixture
def open_terminal(tmp_path):
    terminals = []
    yield lambda: terminals.append(Terminal(tmp_path)) or terminals[-1]
    for terminal in terminals:
        terminal.process.close(force=True)


def test_interactive_session_edits_interrupts_and_saves(open_terminal, tmp_path):
    terminal = open_terminal()
    terminal.enter_line("param strength = 0.8  # ρ")
    assert terminal.screen.buffer[1][len("cog> ")].fg != "default"  # `param` is highlighted
    terminal.enter_line("var C ~ bernoulli(0.5)")
    terminal.send_keys("var E ~ noisy_or(\r", "...>")
    terminal.enter_line("0.1)")
    terminal.send_keys("C -> E : stre\t", "C -> E : strength")
    terminal.enter_line("", "C -> E : strength")
    terminal.enter_line("P(E | C)", "0.8200")

    terminal.enter_line("param strength = 0.5", "Replaced `strength`.")
    terminal.send_keys(UP + UP, "cog> P(E | C)")
    terminal.enter_line("", "0.5500")

    terminal.enter_line("P(E | C, strenth > 0)", "Did you mean `strength`?")
    terminal.send_keys("let x = (1 +\r", "...>")
    terminal.send_keys(CTRL_C, "...>\ncog>")

    # Interrupt a long computation. The output of the preceding line shows that it has started.
    terminal.send_keys("\x1b[200~7 * 6\nquery slow = fixpoint(x[i in 1..100000] = 0, x[i] + 1)\x1b[201~\r", "42")
    terminal.send_keys(CTRL_C, "Interrupted. The model is unchanged.\ncog>")

    terminal.send_keys(CTRL_D, "quit again to discard them.\ncog>")
    terminal.enter_line(":save mine", "Saved mine.cog.")
    terminal.process.send(CTRL_D)
    terminal.process.expect(pexpect.EOF)
    assert terminal.process.wait() == 0

    saved = cogspec.load(tmp_path / "mine.cog")
    assert (saved.outputs, saved.ask("P(E | C)").values) == ({}, pytest.approx([0.55]))
    assert (tmp_path / "mine.cog").read_text("utf-8").startswith("param strength = 0.5  # ρ\n")
    open_terminal().send_keys(UP, "cog> :save mine")
    assert (tmp_path / ".cogspec_history").stat().st_mode & 0o077 == 0
