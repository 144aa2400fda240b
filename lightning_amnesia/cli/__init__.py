"""The `amnesia` command."""

from lightning_amnesia.cli.commands import main

__all__ = ["main"]
