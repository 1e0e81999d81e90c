import json
from unittest import mock

import h5py
import numpy as np
from support import SOURCES, Test, changed, restarted, tool, train, unbroken

from postprocessing import checkpoint

LAST = "checkpoints/step-00000012.h5"


class Compare(Test):
    def found(self, *arguments: object) -> dict:
        outcome = tool("compare", *arguments, "--json")
        found = json.loads(outcome.out, parse_constant=self.fail)
        self.assertEqual(outcome.status, 0 if found["identical"] else 1)
        return found

    def test_another_layout_and_a_restart_are_identical(self) -> None:
        for pair in ((unbroken(), restarted()), (unbroken() / LAST, restarted()), (unbroken() / LAST,) * 2):
            outcome = tool("compare", *pair)
            self.assertEqual((outcome.status, outcome.out.split("\n")[0]), (0, "Identical."))
        self.assertEqual(self.found(unbroken(), restarted())["settings"]["zero.stage"], ["2", "3"])

    def test_finds_the_first_step_and_the_oldest_checkpoint_that_differ(self) -> None:
        found = self.found(unbroken(), changed())
        first_steps = {column["column"]: column["first_step"] for column in found["metrics"]["columns"]}
        self.assertEqual(first_steps, {"lr": 7, "loss": 8, "grad_norm": 8, "valid_loss": 8})
        self.assertEqual((found["first_step"], found["checkpoint"]["steps"]), (7, [8, 8]))
        self.assertIn("Different, from step 7.", tool("compare", unbroken(), changed()).out)
        self.assertTrue(self.found(unbroken(), changed(), "--through=6")["identical"])

    def test_a_fingerprint_alone_tells_a_step_apart_unless_one_run_has_none(self) -> None:
        lines = (unbroken() / "metrics.csv").read_text().splitlines()
        edited = self.scratch / "edited.csv"
        for cell, first_step in (("0123456789abcdef", 5), ("", None), ("1.23E+15", None)):
            edited.write_text("\n".join([*lines[:5], lines[5][:-16] + cell, *lines[6:], ""]))
            self.assertEqual(self.found(unbroken(), edited)["first_step"], first_step)
        self.assertIn("Fingerprints differ from step 8.", tool("compare", unbroken(), changed()).out)

    def test_a_shorter_run_is_not_identical(self) -> None:
        short = self.scratch / "short.csv"
        short.write_text("".join((unbroken() / "metrics.csv").read_text().splitlines(keepends=True)[:5]))
        outcome = tool("compare", short, unbroken())
        self.assertEqual(outcome.status, 1)
        self.assertIn("Identical through step 4, where A ends", outcome.out)

    def test_measures_each_tensor_in_pieces_of_any_size(self) -> None:
        run = self.copy_of(unbroken())
        name = "weights/layers.0.mlp.up.weight"
        with h5py.File(run / LAST, "r+") as file:
            before = file[name][...]
            after = before.copy()
            after[-1, -1] += 0.5
            after[0, 0] = np.nextafter(after[0, 0], np.float32(9))
            file[name][...] = after
            file["weights/layers.0.mlp.up.bias"][0] = np.nan
        relative = np.linalg.norm(after - before) / max(map(np.linalg.norm, (after, before)))
        for elements in (3, 20, 1 << 20):
            with mock.patch.object(checkpoint, "PIECE_ELEMENTS", elements):
                bias, weight = self.found(unbroken(), run)["checkpoint"]["tensors"]
            self.assertEqual((bias["differing"], bias["largest"]), (1, None))
            self.assertEqual((weight["tensor"], weight["differing"]), (name, 2))
            self.assertAlmostEqual(weight["largest"], 0.5, places=6)
            self.assertAlmostEqual(weight["relative"], relative, places=6)

    def test_reads_the_frozen_tensors_in_the_base(self) -> None:
        wide, narrow = (
            train(f"frozen-{precision}", "--model.freeze=embedding", f"--train.precision={precision}")
            for precision in ("fp32", "bf16")
        )
        self.assertTrue(self.found(narrow, copy := self.copy_of(narrow))["identical"])
        tensors = self.found(wide, narrow)["checkpoint"]["tensors"]
        gaps = {each["tensor"]: each["relative"] for each in tensors}
        self.assertTrue(2**-11 < gaps["weights/embedding.tokens"] < 2**-8)
        (base,) = copy.glob("checkpoints/base-*.h5")
        self.assert_refused(tool("compare", narrow, base), "only the frozen tensors")
        base.unlink()
        self.assert_refused(tool("compare", narrow, copy), f"needs the frozen tensors in {base.name}")

    def test_other_shapes_and_bad_files(self) -> None:
        other = SOURCES / "tests/data/format-1/run/checkpoints/step-00000002.h5"
        self.assertIn(
            "up.weight: [32, 8] in A, [24, 6] in B", tool("compare", unbroken() / LAST, other, "--all").out
        )
        self.assert_refused(tool("compare", unbroken(), other), "no step in common")
        cut = self.scratch / "cut.h5"
        cut.write_bytes(other.read_bytes()[:3000])
        self.assert_refused(tool("compare", cut, other), f"cannot read {cut}")
        h5py.File(cut, "w").close()
        self.assert_refused(tool("compare", cut, other), "not a Lockstep checkpoint")
