"""`run --watch` in a subprocess."""

import queue
import subprocess
import sys
import threading

from cogspec.cli.main import main


def test_watch_reruns_after_each_save_and_survives_errors(tmp_path):
    spec, data = tmp_path / "m.cog", tmp_path / "d.csv"
    spec.write_text("query q = (")
    command = [sys.executable, "-m", "cogspec", "run", str(spec), "--watch"]
    lines = queue.Queue()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        threading.Thread(target=lambda: list(map(lines.put, process.stdout)), daemon=True).start()

        def read_next_run():
            output = ""
            while "Watching" not in output:
                output += lines.get(timeout=60)
            return output

        try:
            assert "m.cog:1:" in read_next_run()
            spec.write_text('table d = "d.csv"\nquery q = mean(d.x over d)')
            assert "there is no file" in read_next_run()
            data.write_text("x\n1\n2\n")
            assert "q = 1.5" in read_next_run()
            (tmp_path / "draft").write_text("x\n3\n4\n")
            (tmp_path / "draft").replace(data)  # as many editors save
            assert "q = 3.5" in read_next_run()
        finally:
            process.kill()


def test_a_pack_cannot_be_watched(capsys):
    assert main(["run", "p.zip", "--watch"]) == 2
    assert "only a spec's file can be watched" in capsys.readouterr().err
