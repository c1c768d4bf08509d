"""Run one `difftest bisect`: choose the search, run it, and write the results. Output goes through a `Listener`."""

import json
from dataclasses import replace
from pathlib import Path

from difftest.bisect import git, issue, offline, repro, wording
from difftest.bisect.answer import Answer, Probe
from difftest.bisect.journal import Journal
from difftest.bisect.request import Request, Subject, subject_of
from difftest.bisect.runs import Target
from difftest.bisect.search import Search
from difftest.bisect.standalone import offer, script
from difftest.case import Overrides
from difftest.case.text_file import shown
from difftest.errors import BadUsage
from difftest.findings import CaseResult, Verdict
from difftest.judge import saved
from difftest.report.folder import write_text
from difftest.report.json_file import FILE_NAME, read_report, to_json
from difftest.report.listener import Listener
from difftest.report.results import named, untested
from difftest.report.screen import escaped
from difftest.report.secrets import Secrets
from difftest.report.writer import ReportWriter
from difftest.runner import Runner, RunOptions
from difftest.runner.variants import only_one


class Bisection:
    def __init__(self, request: Request, overrides: Overrides, options: RunOptions, out: Path | None) -> None:
        """Check the request and load its case. A saved capture is searched at once, since that needs no engine."""
        request.check()
        self._request, self._options = request, options
        self._subject: Subject | Answer
        if request.target and saved.is_capture(Path(request.target)):
            if request.over != "layers" or request.git_bisect or (overrides, options) != (Overrides(), RunOptions()):
                raise BadUsage(f"{request.target} is a saved capture, which takes only --engine and --out.")
            self._subject, cases = offline.from_capture(Path(request.target), request.engine), []
        else:
            self._subject = subject = subject_of(request, overrides)
            bad_report = request.bad if request.git_bisect else None
            self._target, cases = _target(Path(bad_report), subject.setup.name) if bad_report else None, [subject.case]
        self.writer = ReportWriter(out, Secrets(cases))

    def run(self, listener: Listener) -> int:
        """Run the search, write its files, and return the exit code."""
        self._listener, subject = listener, self._subject
        with self.writer as writer:
            # Files left by an earlier search could be mistaken for the results of this one.
            for file in (writer.folder / repro.FILE_NAME, writer.folder / issue.FILE_NAME):
                if file.resolve() != Path(self._request.target).resolve():
                    file.unlink(missing_ok=True)
            if isinstance(subject, Answer) or not offer.uses_files(subject.case, writer.folder):
                script.remove(writer.folder)
            if isinstance(subject, Answer):
                return self._conclude([], subject, issue.Extras())
            case = subject.case
            writer.add(named(untested(case, case.dtypes[0], only=subject.setup.name), case))
            writer.write()
            with Runner(writer.folder, self._options, consent=listener.consent, progress=listener.progress) as runner:
                return (self._test_commit if self._request.git_bisect else self._search)(runner, subject)

    def _search(self, runner: Runner, subject: Subject) -> int:
        """Search each of the case's dtypes in turn, and stop at the first that does not match."""
        journal, case, results = Journal(self.writer.folder, self.writer.secrets.redact, self._show), subject.case, []
        for asked in case.dtypes:
            variant = only_one(runner.resources, case, asked)
            dtype, setup = variant.dtype, variant.case.candidates[-1]
            search = Search(runner, variant.case, dtype, journal)
            if subject.good is not None:
                answer = search.over_arguments(variant.case.candidates[0], setup)
            elif subject.releases is not None:
                answer = search.over_releases(setup, *subject.releases)
            else:
                answer = search.over_layers(setup)
            answer.result = named(answer.result, case)
            answer.result.notes = [*dict.fromkeys([*variant.notes, *answer.result.notes])]
            results.append(answer.result)
            if answer.result.engines[0].verdict is not Verdict.MATCH:
                break
        answer.details.probes = journal.probes
        code = self._conclude(results[:-1], answer, self._for_issue(runner, answer, dtype))
        journal.discard()
        return code

    def _for_issue(self, runner: Runner, answer: Answer, dtype: str | None) -> issue.Extras:
        """Describe the faulty engine's environment, and write and run the stand-alone script."""
        case, extras = answer.case, issue.Extras()
        if case is None:
            return extras
        finding = issue.finding_to_show(answer)
        folder, redact = self.writer.folder, self.writer.secrets.redact
        try:
            machine = offer.machine(runner, case.candidates[0], answer.result.id)
            extras.machine = machine.facts
            if self._request.script:
                extras.offer = offer.offer(
                    runner, case, dtype, finding, folder, cpu_route=machine.cpu_route, redact=redact
                )
        except offer.NoScript as reason:
            answer.details.notes.append(f"There is no stand-alone script: {reason}")
        return extras

    def _test_commit(self, runner: Runner, subject: Subject) -> int:
        """Run the case once, and return the exit code for `git bisect run`."""
        case = subject.case.model_copy(update={"expect": ()})
        self._report([named(runner.run(case, dtype), case) for dtype in case.dtypes])
        codes = {git.exit_code(result.engines[0], self._target) for result in self.writer.results}
        return git.BAD if git.BAD in codes else max(codes)

    def _conclude(self, earlier: list[CaseResult], answer: Answer, extras: issue.Extras) -> int:
        folder, redact = self.writer.folder, self.writer.secrets.redact
        case_file = repro.text(answer.repro, redact) if answer.repro else None
        self._report([*earlier, answer.result])
        answer = redact(replace(answer, repro=None, case=None))
        content = json.loads((folder / FILE_NAME).read_bytes()) | {"bisect": to_json(answer.details)}
        written = {"Report": write_text(folder / FILE_NAME, json.dumps(content, indent=2) + "\n")}
        if case_file:
            written["Reproduction"] = write_text(folder / repro.FILE_NAME, case_file)
        if extras.offer:
            written["Without difftest"] = folder / script.FILE_NAME
        if answer.result.engines[0].first_divergence is not None:
            report = issue.text(answer, case_file, extras)
            written["To file upstream"] = write_text(folder / issue.FILE_NAME, report)
        for line in (*wording.conclusions(answer.details), *(f"{what}: {shown(p)}" for what, p in written.items())):
            self._listener.say(escaped(line))
        return int(self.writer.exit_code)

    def _report(self, results: list[CaseResult]) -> None:
        redacted = [self.writer.add(result, index) for index, result in enumerate(results)]
        self.writer.write()
        for result in redacted:
            self._listener.result(result)

    def _show(self, probe: Probe) -> None:
        self._listener.log(f"{probe.asked}: {probe.result}" + " (from the interrupted search)" * probe.resumed)


def _target(report: Path, name: str) -> Target:
    """Return the finding to look for: the first divergence of the setup `name` in a bad commit's report."""
    results = (engine for case in read_report(report) for engine in case.engines if engine.name == name)
    if target := next(filter(None, map(Target.of, results)), None):
        return target
    raise BadUsage(f'{report} has no divergence of "{name}". Give the report of difftest run on a bad commit.')
