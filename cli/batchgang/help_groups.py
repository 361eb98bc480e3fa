"""Lists the commands in --help by what they are for."""

from typing import Any

from typer.core import TyperGroup

GROUPS = {
    "Try a job on this machine": ("demo", "local"),
    "Run jobs on AWS": ("submit", "ls", "status", "cancel"),
    "Watch a running job": ("logs", "top", "stacks", "shell", "exec", "forward"),
    "Get the results": ("download", "report", "shared"),
    "Set up a cluster": ("init", "instances", "doctor", "accept"),
    "Measure the network": ("bench", "compare"),
}


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [
                        (each.ljust(width), self.commands[each].get_short_help_str(90))
                        for each in names
                    ]
                )
