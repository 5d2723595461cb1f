"""Reading the data file, and scoring."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import TestCase

from failure import Failure
from rouge import score
from samples import REFERENCE_PROMPT, Sample, read_samples

from tests.support import records


def read(content: bytes, template: str = REFERENCE_PROMPT) -> list[Sample]:
    with TemporaryDirectory() as folder:
        path = Path(folder, "data.json")
        path.write_bytes(content)
        return read_samples(path, template)


class Texts(TestCase):
    def test_a_file_as_people_save_it_reads_like_a_clean_one(self) -> None:
        text = json.dumps(records(), indent=2, ensure_ascii=False)
        saved = [text.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")]
        saved += ["\n\n".join(map(json.dumps, records())).encode(), text.replace('"input"', '"Input"').encode()]
        for content in saved:
            self.assertEqual(read(content), read(text.encode()))

    def test_an_articles_braces_stay_text(self) -> None:
        self.assertEqual(read(b'[{"input": "{output}", "output": "b"}]', "{{}} {input}"), [Sample("{} {output}", "b")])

    def test_a_bad_file_or_template_is_explained(self) -> None:
        for content, template, reason in [
            (b'[{"article": "a", "id": 1}]', "{input}", "record 1 of .* no `input`. Its keys are `article`, `id`"),
            (b'[{"input": "a", "output": null}]', "{input}", "`output` is null"),
            (b'["a"]', "{input}", "should be an object"),
            (b'[{"input": "a",\n', "{input}", "not JSON.* line 2"),
            (b'["\xc3\xa9\xff"]', "{input}", "not utf-8 at byte 4"),
            (b"[]", "{input}", "no records"),
            (b"[]", "{input", "--template cannot be read"),
            (b"[]", "input", "--template names no key"),
        ]:
            with self.assertRaisesRegex(Failure, reason):
                read(content, template)

    def test_rouge_stems_words_and_splits_sentences(self) -> None:
        # The first pair has the same four stems, two of three bigrams, and the same sentences in another order.
        scores = score([" Cats sleep.  Dogs barked.", ""], ["Dog barks. Cat sleeps.", "Rain."])
        expected = {"rouge1": 50, "rouge2": 33.3333, "rougeL": 25, "rougeLsum": 50, "gen_len": 24, "gen_num": 2}
        self.assertEqual(scores, expected)
