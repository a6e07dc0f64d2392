"""Sentences that qualify a result, with the fields that determine their position in the report."""

from dataclasses import dataclass
from enum import Enum, auto


class NoteTopic(Enum):
    GENERAL = auto()
    RELATIVES = auto()
    GWAS = auto()


@dataclass(frozen=True)
class Note:
    text: str  # without the trait's name
    topic: NoteTopic = NoteTopic.GENERAL
    trait: str | None = None  # None if the note applies to every trait

    def __str__(self) -> str:
        return self.text if self.trait is None else f"{self.trait}: {self.text}"
