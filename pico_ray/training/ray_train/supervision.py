"""What runs in Ray Train's controller: it passes the workers' reports on, and decides which failures are retried."""

import json
from pathlib import Path
from typing import Any

from ray.exceptions import OutOfMemoryError, RayActorError
from ray.train import UserCallback

from pico_ray.errors import UserError, redact
from pico_ray.runtime.paths import LOG_FILE
from pico_ray.runtime.resume import HOW_TO_CONTINUE

OUT_OF_MEMORY = "its node ran out of memory. Raising accumulation needs less, and keeps the result."


class Losses:
    """Counts the groups that were lost with no checkpoint in between. Ray's own limit is on the total of a run."""

    def __init__(self, restarts: int) -> None:
        self._restarts, self._in_a_row, self._checkpoint = restarts, 0, 0

    def see(self, message: dict[str, Any]) -> None:
        """Raises UserError at one loss too many."""
        if message.get("event") in ("Started", "Saved") and message["fields"]["step"] > self._checkpoint:
            self._in_a_row, self._checkpoint = 0, message["fields"]["step"]
        if "lost" in message:
            self._in_a_row += 1
            if self._in_a_row > self._restarts:
                raise UserError(
                    f"Workers were lost {self._in_a_row} time(s) in a row, and restarts is {self._restarts}. "
                    f"The last: {message['lost']} {LOG_FILE} has the details. {HOW_TO_CONTINUE}"
                )


class Supervisor(UserCallback):
    """The controller is on the command's node, so a file of JSON lines is enough to reach the command."""

    def __init__(self, file: Path, losses: Losses) -> None:
        self._file, self._losses = file, losses

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        self._pass_on(metrics[0]["messages"])

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        """Ray starts the group again, unless this raises."""
        for error in worker_exceptions.values():
            if isinstance(error, UserError):
                raise error
        self.lost(*worker_exceptions.values())

    def lost(self, *errors: Exception) -> None:
        self._pass_on([{"lost": cause_of_loss(list(errors))}])

    def _pass_on(self, messages: list[dict[str, Any]]) -> None:
        with self._file.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(message) + "\n" for message in messages)
        for message in messages:
            self._losses.see(message)


def cause_of_loss(errors: list[Exception]) -> str:
    """In plain words. When a worker dies, the first news may be that the others have lost their connection."""
    causes = [getattr(error, "health_check_failure", error) for error in errors]
    if any(isinstance(cause, OutOfMemoryError | MemoryError) or "low on memory" in str(cause) for cause in causes):
        return OUT_OF_MEMORY
    if any(isinstance(cause, RayActorError) or " by peer" in str(cause) for cause in causes):
        return "its process or its node has ended."
    first_line = redact(str(causes[0])).strip().partition("\n")[0]
    return f"{type(causes[0]).__name__}: {first_line[:200].rstrip('.')}."
