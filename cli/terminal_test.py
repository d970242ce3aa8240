"""The command among shells, editors and pipes."""

import json
import subprocess
from pathlib import Path

from testing import jobs
from testing.checkpoint_files import CommandTest, counting, save


class Terminal(CommandTest):
    def test_names_are_escaped_wherever_they_are_printed(self):
        name = "a\x1b[2J\n\r\x9b<b>"
        save(Path("one.safetensors"), {name: counting([4, 2]), f"{name}.bias": counting([])})
        save(Path("two.safetensors"), {name: counting([4, 2], 1), f"{name}2": counting([1])})
        move = ["--tensors", "one.safetensors", "--from", "a=2:S(0)", "--to", "a=2:S(1)"]
        for words in [
            ["inspect", "one.safetensors"],
            ["diff", "one.safetensors", "two.safetensors"],
            ["show", "a=2:S(0)", "--tensors", "one.safetensors", "--svg", "/dev/stdout"],
            ["plan", *move, "--transfers", "--svg", "/dev/stdout"],
            ["run", *move],
            ["reshard", "one.safetensors", "out", "--to", "a=2:S(1)", "--dry-run"],
            ["reshard", "one.safetensors", "out", "--to", "a=2:llama"],
            ["reshard", "one.safetensors", "out", "--transform", '[{"expect": ["b"]}]'],
        ]:
            for more in ([], ["--json"]):
                ran = subprocess.run([jobs.DTENSOR, *words, *more], capture_output=True)
                self.assertNotRegex(
                    (ran.stdout + ran.stderr).decode(), "[\x1b\r\x9b]", words + more
                )
                self.assertIn(ran.returncode, (0, 1, 2))

    def test_a_layout_file_may_be_in_any_usual_encoding(self):
        for text in ("tp=2:S(0)\r\n", '{"mesh": "tp=2", "placements": ["S(0)"]}'):
            for encoding in ("utf-8", "utf-8-sig", "utf-16"):
                Path("layout.txt").write_bytes(text.encode(encoding))
                shown = self.dtensor("show", "layout.txt", "--shape", "4", "--json").stdout
                self.assertEqual([r["local_shape"] for r in json.loads(shown)["ranks"]], [[2], [2]])
        marked = {"mesh": "\ufeffa=1", "placements": ["R"]}
        self.refuses(["show", marked, "--shape", "4"], "can't name a mesh axis")

    def test_a_closed_pipe_ends_it_quietly(self):
        command = [jobs.DTENSOR, "show", "a=65536:S(0)", "--shape", "65536", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            process.stdout.read(1)
            process.stdout.close()
            self.assertEqual(process.stderr.read(), b"")

    def test_bash_completes_commands_options_and_their_values(self):
        script = self.dtensor("completion", "bash").stdout
        for line, offered in [
            ("res", "reshard"),
            ("reshard a b --ov", "--overwrite"),
            ("run --backend t", "threads"),
            ("inspect a", ""),
        ]:
            ask = f"COMP_WORDS=(dtensor {line}) COMP_CWORD={len(line.split())}; _dtensor"
            ran = jobs.run(["bash", "-c", f'{script}{ask}; echo "${{COMPREPLY[*]}}"'])
            self.assertEqual(ran.stdout.strip(), offered)
        self.refuses(["completion", "csh"], "use bash, zsh or fish")
