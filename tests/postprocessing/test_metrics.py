import csv
import io

import numpy as np
from support import Test, unbroken

from postprocessing.files import InputError
from postprocessing.metrics import Metrics, read_metrics


class Reading(Test):
    def setUp(self) -> None:
        super().setUp()
        self.text = (unbroken() / "metrics.csv").read_text()
        self.rows = list(csv.reader(io.StringIO(self.text)))

    def read(self, text: str, was_closed: bool = True) -> Metrics:
        path = self.scratch / "metrics.csv"
        path.write_bytes(text.encode())
        return read_metrics(path, was_closed)

    def assert_rows(self, metrics: Metrics, count: int) -> None:
        self.assertEqual(len(metrics), count)
        for place, name in enumerate(self.rows[0]):
            cells = [row[place] for row in self.rows[1 : count + 1]]
            expected = [
                int(cell[:13], 16) if name == "fingerprint" else float(cell or "nan") for cell in cells
            ]
            np.testing.assert_array_equal(metrics[name], expected, name)

    def test_as_people_save_it(self) -> None:
        def saved(rows: list[list[str]], **dialect: object) -> str:
            text = io.StringIO()
            csv.writer(text, **dialect).writerows(rows)
            return text.getvalue()

        header, *body = self.rows
        forms = {
            "as written": self.text,
            "Windows": "\ufeff" + saved(self.rows),
            "no last line end": self.text.rstrip(),
            "semicolons and decimal commas": saved(self.rows, delimiter=";").replace(".", ","),
            "blanks": self.text.replace(",", ", "),
            "tabs": saved(self.rows, delimiter="\t"),
            "all quoted": saved(self.rows, quoting=csv.QUOTE_ALL),
            "a title and empty rows": saved(
                [["My run"], [], header, *body[:3], [""] * len(header), *body[3:]]
            ),
            "an index": saved([["", *header], *([str(n), *row] for n, row in enumerate(body))]),
            "notes": saved([[*header, "note"], *([*row, 'a,, "b"'] for row in body)]),
            "sorted by loss": saved([header, *sorted(body, key=lambda row: row[header.index("loss")])]),
            "columns moved": saved([row[::-1] for row in self.rows]),
        }
        for form, text in forms.items():
            with self.subTest(form):
                self.assert_rows(self.read(text), 12)

    def test_a_live_file_cut_anywhere_gives_its_whole_rows(self) -> None:
        for length in range(400):
            for zeros in ("", "\0" * 9):
                text = self.text[:length]
                self.assert_rows(self.read(text + zeros, was_closed=False), max(text.count("\n") - 1, 0))

    def test_what_is_wrong_or_ambiguous_is_named(self) -> None:
        for text, message in {
            "step,loss\n1,2.5\n2,#DIV/0!\n": "metrics.csv:3: loss is `#DIV/0!`",
            "step,loss\n1,2,5\n": "metrics.csv:2: the row has 3 cells",
            'step,loss\n"1,000",2.5\n': "metrics.csv:2: step is `1,000`",
            "step;loss\n1.000;2,5\n": "metrics.csv:2: loss is `2,5`",
            "step,loss\n1,2\n1,3\n": "step 1 twice",
            "step,loss\n1.5,2\n": "a step 1.5",
            "step,loss,loss\n1,2,3\n": "two columns are called loss",
            "a,b\n1,2\n": "no header",
        }.items():
            with self.subTest(text), self.assertRaisesRegex(InputError, message):
                self.read(text)
