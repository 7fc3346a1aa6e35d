"""What reading passed over, counted for the summary."""

import dataclasses
from collections.abc import Iterable

MAX_FIELDS = 32
"""Records may have keys without end, such as ids."""


@dataclasses.dataclass
class Omissions:
    reasons: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)
    """How often each applied, and where first."""
    fields: list[str] = dataclasses.field(default_factory=list)
    """Those of records that are no part of a text or a conversation."""

    def add(self, reason: str, where: str) -> None:
        count, first = self.reasons.get(reason, (0, where))
        self.reasons[reason] = count + 1, first

    def add_fields(self, names: Iterable[str]) -> None:
        self.fields += [name for name in names if name not in self.fields]
        del self.fields[MAX_FIELDS:]

    def lines(self) -> list[str]:
        lines = [
            f"{reason}: {first}" + f" and {count - 1:,} more" * (count > 1)
            for reason, (count, first) in self.reasons.items()
        ]
        return lines + [f"unused fields: {', '.join(self.fields)}"] * bool(self.fields)
