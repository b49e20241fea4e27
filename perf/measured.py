"""The figures of the docs, as they are kept between measuring them and writing the tables."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from unifreeze import UnifreezeError
from unifreeze._atomic import replacing
from unifreeze.bench._result import Result, Row, read_result


@dataclass
class Measured:
    """Figures by name. The file is a benchmark result with one more field.

    Attributes:
        setting: The commit, the machine and the versions.
        rows: The timed cases.
        numbers: All other figures, such as accuracies.
    """

    setting: dict[str, str]
    rows: dict[str, Row] = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def read(path: Path) -> "Measured":
        if not path.exists():
            return Measured({})
        result = read_result(path)
        numbers = json.loads(path.read_bytes())["numbers"]
        return Measured(result.machine, {row.name: row for row in result.rows}, numbers)

    def has(self, name: str) -> bool:
        return name in self.rows or name in self.numbers

    def save(self, path: Path) -> None:
        data = Result(tuple(self.rows.values()), self.setting).to_dict()
        with replacing(path, UnifreezeError) as draft:
            text = json.dumps(data | {"numbers": self.numbers}, indent=1)
            draft.write_text(text + "\n", encoding="utf-8")
