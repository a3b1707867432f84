"""Which trial is running, and what the operator has said of the last one."""

from msgspec.structs import replace

from twoam.messages import Message
from twoam.trials import Mark, Trial


class Trials(Message, frozen=True):
    """An episode has one trial at most, so an Agent's memory never passes from one to the next."""

    next_instruction: str = ""
    last: Trial | None = None
    episode: int = 0
    """The one in which `last` began."""

    @property
    def running(self) -> Trial | None:
        return self.last if self.last is not None and self.last.running else None

    def begun(self, episode: int) -> "Trials":
        """Unchanged if this episode has had its trial."""
        if episode == self.episode:
            return self
        number = 1 if self.last is None else self.last.number + 1
        return replace(self, last=Trial(number, self.next_instruction), episode=episode)

    def ended(self) -> "Trials":
        return replace(self, last=self.last and replace(self.last, running=False))

    def marked(self, mark: Mark) -> "Trials | str":
        """Or why the mark is refused."""
        if (last := self.last) is None:
            return "there is no trial to mark yet"
        if mark.number not in (None, last.number):
            return f"the mark for trial {mark.number} is refused, because the last trial is {last.number}"
        last = replace(last, outcome=mark.outcome or last.outcome, note=last.note if mark.note is None else mark.note)
        return replace(self, last=replace(last, running=last.running and mark.outcome is None))
