"""The README's commands and their failures, in a copy of the example, with the real LoadGen and the real binary."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import TestCase

import tiny_gptj
from harness import logged_tokens
from server import Server, started

from tests.support import EXAMPLE, RECORDED, records, records_with_a_long_one

COMMANDS = re.findall(r"^python .*", (EXAMPLE / "README.md").read_text().replace("\\\n", ""), re.MULTILINE)
MAKE, OFFLINE, SERVER, OFFLINE_ACCURACY, SERVER_ACCURACY, BART, FULL_ACCURACY, FULL = COMMANDS
TRANSFORMERS = dict(enumerate(map(json.loads, RECORDED.read_text().splitlines())))
ARTICLES = {index: TRANSFORMERS[index] for index in range(len(records()))}


def wait_until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_running(pid: int) -> bool:
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


class Runs(TestCase):
    def setUp(self) -> None:
        self.here = Path(self.enterContext(TemporaryDirectory()))
        for file in [*EXAMPLE.glob("*.py"), EXAMPLE / "articles.json"]:
            shutil.copy(file, self.here)
        self.succeed(MAKE)

    def start(self, command: str) -> subprocess.Popen[str]:
        words = [sys.executable, *shlex.split(command, comments=True)[1:]]
        process = subprocess.Popen(words, cwd=self.here, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def said(self, process: subprocess.Popen[str], status: int) -> str:
        output = process.communicate(timeout=120)[0]
        self.assertEqual(process.returncode, status, output)
        self.assertNotIn("Traceback", output)
        return output

    def succeed(self, command: str) -> str:
        return self.said(self.start(command), 0)

    def refuse(self, command: str, reason: str) -> None:
        self.assertIn(reason, self.said(self.start(command), 1))

    def result(self, run: str) -> Any:
        return json.loads((self.here / "results" / run / "result.json").read_text())

    def tokens(self, scenario: str) -> dict[int, list[int]]:
        return logged_tokens(self.here / "results" / scenario / "accuracy")

    def start_and_await_an_answer(self) -> tuple[subprocess.Popen[str], int]:
        """A Server accuracy run under way, and its server's process id."""
        process, answers = self.start(SERVER_ACCURACY), self.here / "results/Server/accuracy/answers.jsonl"
        wait_until(lambda: answers.exists() and answers.read_text().count("\n") > 1)
        return process, int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())

    def test_both_scenarios_are_timed_on_each_sample_once(self) -> None:
        for scenario, command in ("Offline", OFFLINE), ("Server", SERVER):
            self.assertRegex(self.succeed(command), rf"(?s)Scenario : {scenario}\n.*amples per second *: \d")
            result = self.result(f"{scenario}/performance")
            self.assertEqual((result["issued"], result["repeated"]), (6, 0))

    def test_a_killed_run_resumes_and_ends_as_an_undisturbed_one(self) -> None:
        process, server = self.start_and_await_an_answer()
        process.kill()
        wait_until(lambda: not is_running(server))
        with (self.here / "results/Server/accuracy/answers.jsonl").open("a") as answers:
            answers.write('{"index": 0, "tok')
        self.succeed(SERVER_ACCURACY)
        self.succeed(OFFLINE_ACCURACY)

        resumed, undisturbed = self.result("Server/accuracy"), self.result("Offline/accuracy")
        self.assertIn(resumed["resumed"], range(1, 6))
        self.assertEqual(resumed["scores"], undisturbed["scores"])
        self.assertGreater(resumed["scores"]["rouge1"], 0)
        self.assertEqual((self.tokens("Server"), self.tokens("Offline")), (ARTICLES, ARTICLES))
        lines = (self.here / "results/Server/accuracy/answers.jsonl").read_text().splitlines()
        self.assertEqual(sorted(json.loads(line)["index"] for line in lines[1:]), list(ARTICLES))

    def test_a_dead_server_ends_the_run_without_a_result(self) -> None:
        process, server = self.start_and_await_an_answer()
        os.kill(server, signal.SIGKILL)
        self.assertRegex(self.said(process, 1), r"record \d failed.*the same command resumes")
        self.assertFalse((self.here / "results/Server/accuracy/result.json").exists())

    def test_answers_are_kept_for_their_own_model_data_and_settings(self) -> None:
        self.succeed(OFFLINE_ACCURACY)
        answers = self.here / "results/Offline/accuracy/answers.jsonl"
        before = answers.read_text()
        self.refuse(f"{OFFLINE_ACCURACY} --max-examples 5", "another data file")
        self.refuse(f"{OFFLINE_ACCURACY} --template {{input}}", "another --template")
        self.refuse(f"{OFFLINE_ACCURACY} -- --max-input-tokens 100", "other settings")
        self.refuse(f"{OFFLINE_ACCURACY} -- --quantize int8", "another model")
        tiny_gptj.save(self.here / "tiny-gptj", seed=1)
        self.refuse(OFFLINE_ACCURACY, "its weights")
        self.assertEqual(answers.read_text(), before)
        answers.write_text(before.replace('"version": 1', '"version": 2'))
        self.refuse(OFFLINE_ACCURACY, "format version 2")

    def test_a_missing_folder_is_not_taken_for_a_hub_id(self) -> None:
        self.refuse(OFFLINE.replace("tiny-gptj", "models/gpt-j"), "models/gpt-j does not exist")

    def test_the_benchmarks_own_layout_with_a_prompt_to_cut(self) -> None:
        (self.here / "tiny-gptj").rename(self.here / "model")
        (self.here / "data").mkdir()
        (self.here / "data/cnn_eval.json").write_text(json.dumps(records_with_a_long_one()))
        # The recorded answers are float32's.
        self.succeed(FULL_ACCURACY.replace("bfloat16", "float32"))
        self.assertEqual((self.tokens("Offline"), self.result("Offline/accuracy")["cut"]), (TRANSFORMERS, 1))

        conf = "gptj.Offline.min_query_count = 14\r\ngptj.Offline.min_duration = 0\r\n"
        (self.here / "user.conf").write_text(conf, encoding="utf-8-sig")
        self.succeed(FULL)
        self.assertEqual([self.result("Offline/performance")[name] for name in ("issued", "repeated")], [14, 7])
        log = (self.here / "results/Offline/performance/server.log").read_text()
        self.assertEqual(set(re.findall(r"cached_tokens=(\d+)", log)), {"0"})

    def test_a_cut_counts_spaces_that_the_tokenizer_gives_no_width(self) -> None:
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        model = {"type": "WordLevel", "vocab": {"a": 0, "Ġa": 1, "Ġ": 2}, "unk_token": "a"}
        tokenizer = {"pre_tokenizer": level, "post_processor": level, "model": model}
        (self.here / "tiny-gptj/tokenizer.json").write_text(json.dumps(tokenizer))
        flags = ["--model-id", str(self.here / "tiny-gptj"), "--max-input-tokens", "5"]
        with started(os.environ["PENSTOCK"], flags, self.here / "server.log") as url:
            self.assertEqual(Server(url).fit("a" + "  a" * 20), "a  a  a")

    def test_a_running_server_is_kept_within_its_limit_and_timed_afresh(self) -> None:
        flags = ["--model-id", str(self.here / "tiny-gptj"), "--max-concurrent-requests", "2"]
        with started(os.environ["PENSTOCK"], flags, self.here / "server.log") as url:
            for command in OFFLINE_ACCURACY, OFFLINE:
                self.succeed(command.replace("--model-path tiny-gptj", f"--url {url}"))
            with Server(url).opener.open(f"{url}/metrics") as response:
                metrics = response.read().decode()
        self.assertEqual(self.tokens("Offline"), ARTICLES)
        self.assertNotRegex(metrics, r'"overloaded"\} [1-9]')
        # The fingerprint, and each article twice.
        self.assertIn("tgi_request_success 13\n", metrics)

    def test_an_encoder_decoder(self) -> None:
        self.succeed(BART.replace("facebook/bart-large-cnn", "t5-small") + " --max-examples 2")
        (result,) = [json.loads(path.read_text()) for path in self.here.glob("results/**/result.json")]
        self.assertEqual((result["prompt_tokens"], result["scores"]["gen_num"]), (512, 2))
        self.assertGreater(result["scores"]["rouge1"], 0)
