"""Extra runs of a setup besides the main one. To add a kind, subclass `ExtraRun` and list it in `needed`."""

from difftest.case import Case, Setup
from difftest.runner.extra import accounting, default_loader, output, served, server, unread_keys, unused_modules
from difftest.runner.extra.base import ExtraRun
from difftest.runner.extra.reload import ReloadRun
from difftest.runner.extra.rollouts import RolloutsRun
from difftest.runner.extra.swapped_adapters import SwappedAdaptersRun
from difftest.runner.options import RunOptions


def needed(case: Case, setup: Setup, options: RunOptions) -> list[type[ExtraRun]]:
    """Return the kinds of extra run that apply, in the order in which they run."""
    kinds = {
        default_loader.DefaultLoaderRun: default_loader.applies(setup),
        served.ServedRun: options.served,
        output.OutputRun: True,
        server.ServerRun: setup.command is not None,
        RolloutsRun: True,
        ReloadRun: case.reload is not None,  # its cold start needs the final launch, and its sleep comes last
        unread_keys.UnreadKeysRun: True,
        unused_modules.UnusedModulesRun: True,
        SwappedAdaptersRun: True,
        accounting.AccountingRun: True,
    }
    return [kind for kind, applies in kinds.items() if applies]
