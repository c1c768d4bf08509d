"""Check that every parameter has a tensor of its shape, and that every tensor has a parameter."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from difftest.checkpoint.check import wording
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import CONFIG
from difftest.checkpoint.layers import TOWER, text_layers
from difftest.checkpoint.matching.compare import Diff, compare, is_harmless
from difftest.checkpoint.matching.explain import Fix, explain
from difftest.checkpoint.matching.meta_model import MetaModel
from difftest.checkpoint.matching.renames import Rename, find_renames
from difftest.checkpoint.matching.stored import Weight, stored_weights
from difftest.checkpoint.patterns import in_order, pattern
from difftest.checkpoint.schemes import has_unchecked_layout, weight_of
from difftest.checkpoint.task import MODULES, task_in
from difftest.findings import Code

_HEADS = ("pooler.", "lm_head.")
_AT_RANDOM = "transformers initialises a missing parameter randomly and continues; an engine may leave it unwritten."


def check_tensors(context: Context, result: CheckResult) -> None:
    contents, meta = context.contents, context.meta
    if meta is None or not contents.tensors:
        context.weights = stored_weights(contents.tensors)
        return
    context.weights = weights = _weights(contents, meta)
    diff = compare(meta, weights)
    result.checked += len(contents.tensors)
    renames = find_renames(weights, diff)
    moved = {old: new for rename in renames for old, new in rename.moved.items()}
    renamed = {moved.get(name, name): stored for name, stored in weights.items()}
    before, diff = diff, compare(meta, renamed) if moved else diff
    fixes, context.meta, diff = explain(meta, renamed, diff)
    places = {
        name: diff.placed.get(moved.get(name, name)) for name in weights if moved.get(name, name) not in diff.misshapen
    }
    context.placed = {name: place for name, place in places.items() if place}

    report = _Report(context, context.meta, renamed, diff, result)
    for rename in renames:
        report.rename(rename, before)
    for fix in fixes:
        report.fix(fix)
    report.misshapen()
    report.encoded()
    report.missing()
    report.unexpected()
    report.tied()


def _weights(contents: Contents, meta: MetaModel) -> dict[str, Weight]:
    needed = {
        name: header
        for name, header in contents.tensors.items()
        if not is_harmless(name) or meta.router.route(name).targets
    }
    # Assume that the tensors of an absent or unreadable shard are right, so that only the shard is reported.
    unread = [name for name, file in contents.index.items() if not contents.shards.get(file) and not is_harmless(name)]
    assumed = {(name if name.rpartition(".")[2] in meta.leaves else weight_of(name)) or name for name in unread}
    return dict.fromkeys(assumed, Weight(None)) | stored_weights(needed, meta.leaves)


class _Report:
    def __init__(
        self, context: Context, meta: MetaModel, weights: dict[str, Weight], diff: Diff, result: CheckResult
    ) -> None:
        self.context, self.meta, self.weights, self.diff, self.result = context, meta, weights, diff, result
        self.layers = text_layers([*weights, *diff.missing])

    def rename(self, rename: Rename, before: Diff) -> None:
        old, new = next(iter(rename.moved.items()))
        parts = [part for name in rename.moved for part in self.context.weights[name].parts]
        if rename.old and rename.new:
            how = f"rename `{rename.old}` to `{rename.new}` at the start of their names"
        else:
            how = f"remove `{rename.old}` from" if rename.old else f"put `{rename.new}` at"
            how += " the start of their names"
        loading = [name for name in before.placed if pattern(name).startswith(rename.old)]
        self.result.error(
            Code.RENAMED_TENSORS,
            f"{type(self.meta.model).__name__} does not load {wording.count(len(parts), 'tensor')}, "
            f"because it expects other names: {old} should be {new}.",
            f"Fix: {how}.",
            f"Do not rename those that already load: {wording.tensors(loading)}." if loading else "",
            f"By shape they could also be {wording.some(rename.alternatives)}." if rename.alternatives else "",
            **self._place(new),
        )

    def fix(self, fix: Fix) -> None:
        by_kind = defaultdict(set)
        for kind, name, _ in fix.resolved:
            by_kind[kind].add(name)
        first = in_order(by_kind["misshapen"] or by_kind["missing"] or by_kind["unexpected"])[0]
        place = self._place(first, fix.before) | {"file": CONFIG, "key": fix.key}
        name, change = fix.key.rpartition(".")[2], wording.edit(fix.key, fix.value, fix.stated)
        if name == "tie_word_embeddings" and by_kind["missing"]:
            self.result.error(
                Code.MISSING_TENSOR,
                f"{first} is not stored, and the config does not tie it to the embeddings. {_AT_RANDOM}",
                f"Fix: save it. Or, if the model was trained with a tied head, {change} in {CONFIG}.",
                **place,
            )
            return
        only_missing = not by_kind["misshapen"] and not by_kind["unexpected"]
        configured = f"{'gives' if fix.stated else 'implies'} {wording.value(fix.was)}"
        self.result.error(
            Code.CONFIG_MISMATCH,
            f"The tensors imply {name} {wording.value(fix.value)} and the config "
            f"{configured if fix.stated or fix.was is not None else 'leaves it unset'}.",
            self._shapes(by_kind["misshapen"], fix.before) if by_kind["misshapen"] else "",
            f"Missing under the config: {wording.tensors(by_kind['missing'])}." if by_kind["missing"] else "",
            f"Stored but not loaded: {wording.tensors(by_kind['unexpected'])}." if by_kind["unexpected"] else "",
            f"Fix: {change} in {CONFIG}.",
            "If the config is right, restore the missing tensors instead." if only_missing else "",
            *(f"Another fix that fits: {wording.edit(key, value, True)}." for key, value in fix.alternatives[:2]),
            **place,
        )

    def misshapen(self) -> None:
        if names := self.diff.misshapen:
            first = in_order(names)[0]
            flipped = self.weights[first].shape == (self.diff.placed[first].shape or ())[::-1]
            cause = f"{first} looks transposed." if flipped else "No single config value accounts for it."
            self.result.error(Code.MISSHAPEN_TENSOR, self._shapes(names, self.diff), cause, **self._place(first))

    def encoded(self) -> None:
        """Report weights that are stored under suffixes that no known format uses."""
        groups = defaultdict(list)
        for name in in_order(self.diff.placed):
            if self.weights[name].unrecognised:
                groups[tuple(sorted({part.rpartition(".")[2] for part in self.weights[name].parts}))].append(name)
        for endings, names in groups.items():
            spelled = " and ".join(f"`.{ending}`" for ending in endings)
            if has_unchecked_layout(self.context.contents.config):
                self.result.gap(
                    f"The shapes of {spelled} tensors, which are specific to their quantisation method.", names[0]
                )
                continue
            parts = [header for name in names for header in self.weights[name].parts.values()]
            plain = len(endings) == 1 and parts[0].shape == self.diff.placed[names[0]].shape and "F" in parts[0].dtype
            self.result.error(
                Code.RENAMED_TENSORS if plain else Code.UNKNOWN_WEIGHT_FORMAT,
                f"The files hold {wording.count(len(names), 'weight')} as {spelled} in place of `.weight`: "
                f"{wording.tensors(name.removesuffix('.weight') for name in names)}.",
                f"transformers skips {wording.count(len(parts), 'such tensor')} and initialises the weights randomly.",
                f"Fix: rename {spelled} to `.weight`."
                if plain
                else "Fix: convert them back to `.weight`, or load them with the plugin of the tool that wrote them.",
                **self._place(names[0]),
            )

    def missing(self) -> None:
        if any(not tensors for tensors in self.context.contents.shards.values()) and not self.context.contents.index:
            return  # the missing tensors may be in the unreadable shard
        contents = self.context.contents
        if MODULES in contents.files or task_in(contents.config) == "embed":  # an embedding uses no head
            self.diff.missing = {k: v for k, v in self.diff.missing.items() if not k.startswith(_HEADS)}
        tower = [name for name, place in self.diff.missing.items() if self.meta.in_tower(place.parameter)]
        if text := in_order(self.diff.missing.keys() - set(tower)):
            lacks = f"The checkpoint lacks {wording.count(len(text), 'tensor')}: {wording.tensors(text)}."
            self.result.error(
                Code.MISSING_TENSOR, lacks, _AT_RANDOM, "Fix: save the full model again.", **self._place(text[0])
            )
        if tower and not self.context.text_only:
            self.result.error(
                Code.MISSING_TENSOR,
                f"The checkpoint lacks {wording.count(len(tower), 'tensor')} outside the text model: "
                f"{wording.tensors(tower)}.",
                "Fix: copy them from the original model, or use it for text alone, with `modalities: [text]`.",
                **self._place(in_order(tower)[0]),
            )

    def unexpected(self) -> None:
        parts = {part: name for name in self.diff.unexpected for part in self.weights[name].parts or [name]}
        # Releases often carry a tower's unused head, which every loader skips.
        for report, in_tower in ((self.result.error, False), (self.result.warning, True)):
            if names := in_order(part for part in parts if bool(TOWER.search(part)) == in_tower):
                report(
                    Code.UNEXPECTED_TENSOR,
                    f"{type(self.meta.model).__name__} has no parameter for "
                    f"{wording.count(len(names), 'stored tensor')}: {wording.tensors(names)}.",
                    "transformers skips them; an engine may skip them or refuse to start.",
                    "Fix: remove them, or correct the config if they belong to the model.",
                    **self._place(parts[names[0]]) | {"location": names[0]},
                )

    def tied(self) -> None:
        model = self.meta.model
        try:
            embeddings = model.get_input_embeddings()
        except NotImplementedError:
            return
        embedding = next((f"{name}.weight" for name, module in model.named_modules() if module is embeddings), None)
        stored = {place.parameter for place in self.diff.placed.values()} & self.meta.ties.get(embedding or "", set())
        if len(stored) > 1:
            self.result.gap("The head is tied and also stored. Headers cannot show whether they are equal.", embedding)
        elif stored and embedding not in stored:
            self.result.warning(
                Code.TIED_HEAD,
                f"The head is tied, and only {stored.pop()} is stored.",
                "An engine that skips a tied head gets no embeddings.",
                f"Fix: store it as {embedding}.",
                location=embedding,
                file=CONFIG,
                key="tie_word_embeddings",
            )

    def _shapes(self, names: Collection[str], diff: Diff) -> str:
        first = in_order(names)[0]
        found, wanted = wording.shape(self.weights[first].shape or ()), wording.shape(diff.placed[first].shape or ())
        others = f" In all, {len(names):,} are misshapen: {wording.tensors(names)}." if len(names) > 1 else ""
        return f"{first} is {found} where the config gives {wanted}.{others}"

    def _place(self, name: str, diff: Diff | None = None) -> dict[str, Any]:
        """Return the ``location``, ``layer`` and ``file`` for a finding about the weight ``name``."""
        diff = diff or self.diff
        place = diff.placed.get(name) or diff.missing.get(name)
        parts = self.weights[name].parts.values() if name in self.weights else ()
        file = next((header.file for header in parts), next(iter(self.context.contents.shards)))
        return {"location": place.parameter if place else name, "layer": self.layers.get(name), "file": file}
