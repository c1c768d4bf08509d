"""Runs that a setup needs besides its main one. A new kind is a subclass of `ExtraRun` and a row in `needed`."""

from difftest.case import Setup
from difftest.runner.extra import default_loader, served
from difftest.runner.extra.base import ExtraRun
from difftest.runner.options import RunOptions


def needed(setup: Setup, options: RunOptions) -> list[type[ExtraRun]]:
    kinds = {default_loader.DefaultLoaderRun: default_loader.applies(setup), served.ServedRun: options.served}
    return [kind for kind, applies in kinds.items() if applies]
