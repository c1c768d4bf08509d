"""Turn the targets that the user names into cases that are ready to run."""

from collections.abc import Iterable
from pathlib import Path, PurePath

from difftest.case import discovery, locations
from difftest.case.case_file import Draft, read_case_file
from difftest.case.model import Case
from difftest.case.overrides import Overrides, apply_overrides, command_model
from difftest.case.place import Place
from difftest.case.text_file import is_file, is_folder, shown
from difftest.errors import BadUsage
from difftest.folder_kinds import is_trainer_output, what_it_is


def load_case(path: Path | str, overrides: Overrides | None = None, *, name: str | None = None) -> Case:
    """Load one case file, with its difftest.yaml defaults and `overrides` applied."""
    source = Place(str(path)).path(path)
    draft = Draft()
    for file in (*discovery.defaults_files(source), source):
        draft = read_case_file(file, draft)
    if model := command_model(overrides or Overrides()):
        draft = Draft(draft.fields | {"model": model}, draft.setups)
    if "model" not in draft.fields:
        raise BadUsage(f'{shown(source)}:1: the key "model" is required, as in "model: openai-community/gpt2".')
    case = Case(name=name or discovery.unique_names([_label(source)])[0], source=source, **draft.fields)
    return apply_overrides(case, draft, overrides or Overrides())


def load_targets(targets: Iterable[Path | str], overrides: Overrides | None = None) -> list[Case]:
    """Load the cases of all targets. A target is a case file, a folder of cases, a checkpoint folder or a hub id."""
    if not (targets := list(targets)):
        if not (model := command_model(overrides or Overrides())):
            raise BadUsage("give a TARGET, or a --command that names its model.")
        targets = [model]
    found = list(dict.fromkeys(item for target in targets for item in _expand(str(target))))
    if not found:
        raise BadUsage("no case was named: difftest.yaml only holds defaults. Give a case file, or its folder.")
    names = discovery.unique_names([_label(item) for item in found])
    return [
        load_case(item, overrides, name=name)
        if isinstance(item, Path)
        else apply_overrides(Case(name=name, model=item), Draft(), overrides or Overrides())
        for item, name in zip(found, names, strict=True)
    ]


def _label(item: Path | str) -> PurePath:
    return item.parent / item.stem if isinstance(item, Path) else PurePath(item)


def _are_cases(files: list[Path]) -> bool:
    """Return whether YAML files are cases, and not the settings that a trainer leaves beside its checkpoints."""
    try:
        return all(map(load_case, files))
    except BadUsage:
        return False


def _expand(target: str) -> Iterable[Path | str]:
    """Return a target's case files as `Path`s, or its checkpoint folder or hub id as a string."""
    if not target.strip():
        raise BadUsage("a target is empty. Give a case file, a folder of cases, a checkpoint folder or a hub id.")
    place = Place(target)
    path = place.path(target)
    if is_folder(path):
        if discovery.is_checkpoint(path):
            return [str(path)]
        if (files := discovery.case_files(path)) and (not is_trainer_output(path) or _are_cases(files)):
            return files
        raise place.error(
            what_it_is(path) or "this folder holds neither case files (*.yaml) nor a checkpoint (config.json)."
        )
    if kind := what_it_is(path):
        raise place.error(kind)
    if is_file(path):
        if not discovery.is_yaml(path):
            raise place.error("a case file ends in .yaml or .yml. For a checkpoint, give its folder.")
        # A shell glob such as cases/*.yaml also matches difftest.yaml.
        return [] if discovery.is_defaults(path) else [path]
    if locations.is_hub_id(target) or "://" in target:
        return [locations.checkpoint(target, place)]
    raise place.error(locations.missing("file or folder", path))
