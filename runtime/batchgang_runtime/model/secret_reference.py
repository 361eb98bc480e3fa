"""What follows the = of --secret: a secret's name or ARN, and perhaps a key in its JSON."""

from dataclasses import dataclass

_FIELDS_IN_ARN = 7


@dataclass(frozen=True)
class SecretReference:
    secret_id: str
    key: str = ""  # empty for the whole secret
    version_stage: str = ""
    version_id: str = ""

    @classmethod
    def parse(cls, text: str) -> "SecretReference":
        """Reads ID, or ID:KEY:STAGE:VERSION as ECS spells it. Any other text is taken as an id."""
        fields = text.split(":")
        if len(fields) != (_FIELDS_IN_ARN if text.startswith("arn:") else 1) + 3:
            return cls(text)
        return cls(":".join(fields[:-3]), *fields[-3:])

    @property
    def region(self) -> str | None:
        fields = self.secret_id.split(":")
        return fields[3] if len(fields) >= _FIELDS_IN_ARN else None
