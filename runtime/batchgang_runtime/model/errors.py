"""The one error that users cause."""


class ConfigError(Exception):
    """Bad input. The message names the value and the constraint; `advice` gives the fix."""

    def __init__(self, message: str, advice: str = "") -> None:
        super().__init__(message)
        self.advice = advice

    @property
    def full_text(self) -> str:
        return f"error: {self}\n{self.advice}".rstrip()
