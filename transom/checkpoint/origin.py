"""Tells whether two services have loaded the same version of a model."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Origin:
    """Which version of a model a service has loaded."""

    commit: str | None = None  # the hub's; a plain folder has none
    text_files: dict[str, str] = field(default_factory=dict)  # digests of the tokenizer and the template

    def conflict(self, other: "Origin", owner: str) -> str | None:
        """Why a service of the `other` origin cannot work with this one, which is the `owner`'s."""
        if self.commit and other.commit:
            if self.commit == other.commit:
                return None
            return (
                f"it has commit {other.commit} of the model, and {owner} has {self.commit}; "
                "start them with the same --revision"
            )
        for name, digest in self.text_files.items():
            if other.text_files.get(name, digest) != digest:
                return f"its {name} differs from {owner}'s; start them with the same files"
        return None
