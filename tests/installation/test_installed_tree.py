"""`cmake --install`, after which the tree is moved."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD", SOURCES / "build"))
MPIEXEC = re.findall(r"^MPIEXEC_EXECUTABLE:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)[0]


class InstalledTree(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.scratch = Path(tempfile.mkdtemp()).resolve()
        cls.addClassCleanup(shutil.rmtree, cls.scratch)
        first = cls.scratch / "first"
        subprocess.run(
            ["cmake", "--install", BUILD, "--prefix", first], check=True, stdout=subprocess.DEVNULL
        )
        cls.prefix = first.rename(cls.scratch / "moved on")

    def bash(self, script: str) -> str:
        # The tools take the first python3 in PATH, which is to be this one.
        path = os.pathsep.join(
            [str(self.prefix / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        places = {"PATH": path, "MPIEXEC": MPIEXEC, "prefix": str(self.prefix), "sources": str(SOURCES)}
        result = subprocess.run(
            ["bash", "-c", script], cwd=self.scratch, env=os.environ | places, capture_output=True, text=True
        )
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout

    def test_a_first_day(self) -> None:
        self.assertIn("Identical.", self.bash('"$sources/tests/installation/first-day"'))

    def test_the_program_finds_arrow_in_the_moved_tree(self) -> None:
        if "Arrow" not in self.bash("lockstep --version"):
            self.skipTest("this build is without Arrow")
        (self.scratch / "a.csv").write_text("text\nwords\n")
        self.assertIn("CSV", self.bash("lockstep prepare a.csv --output words"))
        self.assertNotIn("libarrow", self.bash('ldd "$prefix/bin/lockstep"'))
        self.assertNotIn("pyarrow-", self.bash('ldd "$prefix/lib/lockstep/arrow.so"'))

    def test_job_scripts_find_the_program_and_their_library(self) -> None:
        for script in self.prefix.glob("share/lockstep/jobs/[slp]*.sh"):
            marked = re.findall(r"# ---- Edit from here.*# ---- to here", script.read_text(), re.DOTALL)[0]
            found = self.bash(f'{marked}\nrealpath -e "$lockstep" "$jobs/lib/chain.sh"').splitlines()
            self.assertEqual(found[0], str(self.prefix / "bin/lockstep"))

    def test_a_scaling_study_through_an_installed_job_script(self) -> None:
        table = self.bash("""
            set -e; mkdir study && cd study && mkdir bin spool
            printf '#!/bin/sh\\nexec "$MPIEXEC" "$@"\\n' >bin/mpiexec && chmod +x bin/mpiexec
            export MPIEXEC=$(command -v "$MPIEXEC") SPOOL=$PWD/spool
            PATH=$PWD/bin:$sources/tests/schedulers/lsf:$PATH
            sed s/THREADS=16/THREADS=1/ "$prefix/share/lockstep/jobs/lsf-cpu.sh" >job.sh
            cp "$sources"/tests/data/format-1/{corpus.*,run/input.ini} .
            lockstep-scaling jobs input.ini --strong --ranks 1,2 --steps 5 --job job.sh --output strong
            strong/submit && lockstep-scaling plot strong
        """)
        self.assertRegex(table, r"\n  2 .* same bits in 5 steps\n")

    def test_man_pages_have_every_command_and_option(self) -> None:
        commands = re.findall(r"^  (\w+) ", self.bash("lockstep --help"), re.MULTILINE)
        self.assertIn("train", commands)
        for words in [
            *(f"lockstep {command}" for command in commands),
            "lockstep-report",
            "lockstep-scaling jobs",
        ]:
            page = (
                (self.prefix / f"share/man/man1/{words.replace(' ', '-')}.1").read_text().replace(r"\-", "-")
            )
            for term in re.findall(
                r"^  (?:-\w \[ )?(--[\w-]+|\w+\.\w+)", self.bash(f"{words} --help"), re.MULTILINE
            ):
                self.assertRegex(page, rf"\n\.TP\n.*{re.escape(term)}", words)

    def test_completion(self) -> None:
        for line, expected in {
            "lockstep ins": ["inspect"],
            "lockstep train tiny.ini --model.hidd": ["--model.hidden="],
            "lockstep train tiny.ini --train.precision = ": ["fp32", "bf16", "fp16"],
            "lockstep train tiny.ini --train.precision = b": ["bf16"],
            "lockstep plan tiny.ini --model.hidd": ["--model.hidden="],
            "lockstep-scaling jobs --train.recompute = f": ["full"],
            "lockstep train ti": [],
            "lockstep export --o": ["--output", "--overwrite"],
            "lockstep export --output ": [],
            "lockstep-scaling p": ["plot"],
            "lockstep-report run --against h": ["hours"],
        }.items():
            words = line.removesuffix(" ").split() if line.endswith("= ") else line.split(" ")
            found = self.bash(f"""
                source "$prefix/share/bash-completion/completions/{words[0]}"
                COMP_WORDS=({" ".join(f"'{word}'" for word in words)}) COMP_CWORD={len(words) - 1}
                _lockstep && echo "${{COMPREPLY[@]}}"
            """)
            self.assertEqual(found.split(), expected, line)

    @unittest.skipUnless(shutil.which("modulecmd"), "Environment Modules is not installed")
    def test_the_module_finds_its_prefix_through_a_link(self) -> None:
        (self.scratch / "modules/lockstep").mkdir(parents=True)
        (module,) = self.prefix.glob("share/modulefiles/lockstep/*")
        (self.scratch / "modules/lockstep/1").symlink_to(module)
        loading = 'eval "$(MODULEPATH=$PWD/modules modulecmd bash load lockstep)"; echo "$LOCKSTEP_SHARE"'
        self.assertEqual(self.bash(loading).strip(), str(self.prefix / "share/lockstep"))

    def test_the_commit_survives_an_archive_and_ignores_a_repository_around_it(self) -> None:
        if not shutil.which("git"):
            self.skipTest("git is not installed")
        header = 'cmake -DHEADER=commit.hpp -P {}/cmake/WriteCommit.cmake && cut -s -d\\" -f2 commit.hpp'
        commit, clean, changed, archived, copied = self.bash(f"""
            set -e; unset "${{!GIT_@}}"
            mkdir -p repository/cmake && cd repository && git init -q
            cp "$sources/.gitattributes" . && cp "$sources/cmake/WriteCommit.cmake" cmake
            sed -i 's/^set(commit ".*")$/set(commit "$Format'':%H$")/' cmake/WriteCommit.cmake
            git add . && git -c user.name=a -c user.email=a -c commit.gpgsign=false commit -qm a
            git rev-parse HEAD | cut -c-12
            {header.format(".")}
            echo >>.gitattributes && {header.format(".")}
            git archive --prefix=archive/ HEAD | tar -x && {header.format("archive")}
            mkdir copy && cp -r cmake copy && {header.format("copy")}
        """).split()
        self.assertEqual(
            [clean, changed, archived, copied], [commit, f"{commit}-modified", commit, "unknown"]
        )
