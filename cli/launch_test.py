"""dtensor launch, with shell scripts as its ranks."""

import os
import signal
import time
import unittest

from testing.jobs import finish, is_running, launch, run, start


def script(ranks, text, *options):
    return [*launch(ranks, *options), "sh", "-c", text]


def await_ends(pids):
    for _ in range(1000):
        if not any(map(is_running, pids)):
            return True
        time.sleep(0.01)
    return False


class LaunchTest(unittest.TestCase):
    def test_every_line_is_whole_and_has_its_rank(self):
        ran = run(
            script(3, 'seq -f "$DTENSOR_RANK of $DTENSOR_WORLD_SIZE: %g" 20000; printf end >&2')
        )
        self.assertEqual(ran.returncode, 0)
        for rank in range(3):
            own = [line for line in ran.stdout.splitlines() if line.startswith(f"[{rank}] ")]
            self.assertEqual(own, [f"[{rank}] {rank} of 3: {n}" for n in range(1, 20001)])
        self.assertEqual(sorted(ran.stderr.splitlines()), ["[0] end", "[1] end", "[2] end"])

    def test_the_program_gets_its_words_as_typed_and_rank_0_gets_the_input(self):
        words = ["-n", "--", "[a,b]", "", "two words", "--help"]
        for command in (launch(1), launch(1)[:-1]):
            ran = run([*command, "printf", "<%s>", *words])
            self.assertEqual(ran.stdout, "[0] " + "".join(f"<{word}>" for word in words) + "\n")
        self.assertEqual(finish(start([*launch(2), "cat"]), "hello\n").stdout, "[0] hello\n")

    def test_the_first_failure_is_the_exit_status_and_ends_the_rest(self):
        # Rank 0 fails later, and rank 2 has to be killed.
        cases = "0) trap 'exit 9' TERM; sleep 999 & wait;; 1) sleep 0.2; {};; "
        cases += "2) trap '' TERM; sleep 999"
        for ending, status, words in (
            ("exit 7", 7, "rank 1 exited with status 7"),
            ("kill -KILL $$", 137, "rank 1 died of signal 9 (Killed)"),
        ):
            text = f"case $DTENSOR_RANK in {cases.format(ending)};; esac"
            ran = run(script(3, text, "--grace", "100ms"))
            self.assertEqual(ran.returncode, status)
            self.assertIn(f"dtensor: {words}\n", ran.stderr)

    def test_signals_are_passed_on(self):
        for name in ("INT", "TERM", "HUP", "USR1"):
            text = f"trap 'echo caught; exit 0' {name}; echo ready; while :; do sleep 0.05; done"
            process = start(script(2, text))
            self.assertEqual(len({process.stdout.readline() for _ in range(2)}), 2)
            process.send_signal(getattr(signal, "SIG" + name))
            ran = finish(process)
            self.assertEqual(sorted(ran.stdout.splitlines()), ["[0] caught", "[1] caught"])
            self.assertEqual(ran.returncode, 0)

    def test_nothing_outlives_it(self):
        ran = run(script(2, "sleep 999 & echo $!"))
        self.assertTrue(await_ends([int(line.split()[1]) for line in ran.stdout.splitlines()]))
        process = start(script(2, "echo $$; exec sleep 999"))
        pids = [int(process.stdout.readline().split()[1]) for _ in range(2)]
        os.kill(process.pid, signal.SIGKILL)
        finish(process)
        self.assertTrue(await_ends(pids))

    def test_a_closed_pipe_ends_the_ranks(self):
        ran = run(["sh", "-c", '"$@" yes | head -n 1', "sh", *launch(2)])
        self.assertRegex(ran.stdout, r"^\[\d\] y\n$")
