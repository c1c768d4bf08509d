"""The ``difftest`` command line."""


def main() -> None:
    # Imported here, so that importing one command does not import them all.
    from difftest.cli.app import app
    from difftest.cli.exits import run_and_exit

    run_and_exit(app)
