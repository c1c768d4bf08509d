"""Carry out `difftest bisect`: show its probes, and write its answer."""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from difftest.bisect import git, offline, repro, wording
from difftest.bisect.answer import Answer, Probe
from difftest.bisect.journal import Journal
from difftest.bisect.request import Request, Subject, subject_of
from difftest.bisect.runs import Wanted
from difftest.bisect.search import Search
from difftest.case.text_file import shown
from difftest.cli.exits import unforeseen
from difftest.cli.flags import CaseFlags
from difftest.errors import BadUsage, DifftestError, ExitCode
from difftest.findings import CaseResult, Verdict, exit_code
from difftest.judge import saved
from difftest.report import terminal
from difftest.report.files import write_reports
from difftest.report.folder import held_folder, write_text
from difftest.report.json_file import FILE_NAME, read_report, to_json
from difftest.report.progress import Progress
from difftest.report.results import named, untested
from difftest.report.screen import Screen, inert
from difftest.report.secrets import Secrets
from difftest.runner import Runner

__all__ = ["Request", "carry_out"]


def carry_out(request: Request, flags: CaseFlags, out: Path | None) -> int:
    held = ExitStack()
    command = _Command(request, flags, held)
    try:
        with held:
            return command.run(out)
    except DifftestError as error:
        command.complain(str(error))
        code = error.exit_code
    except Exception:
        command.complain(unforeseen())
        code = ExitCode.COULD_NOT_TEST
    # git takes any other code up to 127 for "bad".
    return git.CANNOT_TEST if request.git_bisect else int(code)


class _Command:
    def __init__(self, request: Request, flags: CaseFlags, held: ExitStack) -> None:
        self._request, self._flags, self._held, self._secrets = request, flags, held, Secrets([])
        self._stdout, self._stderr, self._progress = Screen(sys.stdout), Screen(sys.stderr), Progress(sys.stderr)

    def run(self, out: Path | None) -> int:
        request = self._request
        request.check()
        if saved.is_capture(Path(request.target)):
            if request.over != "layers" or request.git_bisect or self._flags != CaseFlags():
                raise BadUsage(f"{request.target} is a saved capture, which takes only --engine and --out.")
            answer = offline.from_capture(Path(request.target), request.engine)
            return self._conclude(self._folder(out), [], answer)
        subject = subject_of(request, self._flags.overrides())
        wanted = _wanted(Path(request.bad), subject.setup.name) if request.git_bisect and request.bad else None
        self._secrets, folder = Secrets([subject.case]), self._folder(out)
        case = subject.case
        write_reports(
            folder, [self._secrets.hide(named(untested(case, case.dtypes[0], only=subject.setup.name), case))]
        )
        opened = Runner(folder, consent=self._consent, progress=self._tell, require_gpu=self._flags.require_gpu)
        try:
            with opened as runner:
                if request.git_bisect:
                    return self._test_commit(runner, subject, folder, wanted)
                return self._search(runner, subject, folder)
        finally:
            self._progress.clear()
            self._secrets.hide_in_logs(folder)

    def complain(self, text: str) -> None:
        self._stderr.say(self._secrets.hide(text))

    def _search(self, runner: Runner, subject: Subject, folder: Path) -> int:
        """Goes through the case's dtypes until one does not match."""
        journal, case, results = Journal(folder, self._secrets.hide, self._show), subject.case, []
        for dtype in case.dtypes:
            search = Search(runner, case, dtype, journal, require_gpu=self._flags.require_gpu)
            if subject.good is not None:
                answer = search.over_arguments(subject.good, subject.setup)
            elif subject.releases is not None:
                answer = search.over_releases(subject.setup, *subject.releases)
            else:
                answer = search.over_layers(subject.setup)
            answer.result = named(answer.result, case)
            results.append(answer.result)
            if answer.result.engines[0].verdict is not Verdict.MATCH:
                break
        answer.details.probes = journal.probes
        code = self._conclude(folder, results[:-1], answer)
        journal.discard()
        return code

    def _test_commit(self, runner: Runner, subject: Subject, folder: Path, wanted: Wanted | None) -> int:
        case = subject.case.model_copy(update={"expect": ()})
        results = [self._secrets.hide(named(runner.run(case, dtype), case)) for dtype in case.dtypes]
        self._report(folder, results)
        codes = {git.exit_code(result.engines[0], wanted) for result in results}
        return git.BAD if git.BAD in codes else max(codes)

    def _conclude(self, folder: Path, earlier: list[CaseResult], answer: Answer) -> int:
        hide = self._secrets.hide
        case_file = repro.text(answer.repro, hide) if answer.repro else None
        answer = hide(replace(answer, repro=None))
        results = [*map(hide, earlier), answer.result]
        self._report(folder, results)
        content = json.loads((folder / FILE_NAME).read_bytes()) | {"bisect": to_json(answer.details)}
        written = {"Report": write_text(folder / FILE_NAME, json.dumps(content, indent=2) + "\n")}
        if case_file:
            written["Reproduction"] = write_text(folder / repro.FILE_NAME, case_file)
        if answer.result.engines[0].first_divergence is not None:
            written["To file upstream"] = write_text(
                folder / wording.FILE_NAME, wording.issue(answer, case_file, inert)
            )
        for line in (*wording.conclusions(answer.details), *(f"{what}: {shown(p)}" for what, p in written.items())):
            self._stdout.say(inert(line))
        return int(exit_code(results))

    def _report(self, folder: Path, results: list[CaseResult]) -> None:
        self._progress.clear()
        write_reports(folder, results)
        for result in results:
            self._stdout.show(terminal.case_view(result, unicode=self._stdout.unicode))

    def _folder(self, out: Path | None) -> Path:
        folder = self._held.enter_context(held_folder(out, Path.cwd()))
        for name in (repro.FILE_NAME, wording.FILE_NAME):  # an earlier search's, which would pass for this one's
            if (folder / name).resolve() != Path(self._request.target).resolve():
                (folder / name).unlink(missing_ok=True)
        return folder

    def _show(self, probe: Probe) -> None:
        self._progress.clear()
        line = f"{probe.asked}: {probe.result}" + (" (from the interrupted search)" if probe.resumed else "")
        self._stderr.say(inert(self._secrets.hide(line)))

    def _tell(self, line: str) -> None:
        self._progress.update(self._secrets.hide(line))

    def _consent(self, question: str) -> bool:
        if self._flags.install or not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            return self._flags.install
        self._progress.clear()
        self._stderr.say(f"{self._secrets.hide(question)} [y/N] ", end="")
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def _wanted(report: Path, name: str) -> Wanted:
    results = (engine for case in read_report(report) for engine in case.engines if engine.name == name)
    if wanted := next(filter(None, map(Wanted.of, results)), None):
        return wanted
    raise BadUsage(f'{report} has no divergence of "{name}". Give the report of difftest run on a bad commit.')
