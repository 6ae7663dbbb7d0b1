"""One W&B run, through the official client."""

import contextlib
import fcntl
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from .._errors import InputError
from .._secrets import HIDDEN, hide, is_secret_name
from .._security import is_loopback
from .directory import Notice, Row, read_json

# As the learner's own.
EXIT_CODES = {"finished": 0, "stopped": 75}
_SILENT_MODES = ("offline", "dryrun", "disabled")


def load_client() -> Any:
    """The `wandb` module, which sends no reports of its own errors unless the user asks it to."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    server, dials = urlsplit(os.environ.get("WANDB_BASE_URL", "")), os.environ.get("WANDB_MODE") not in _SILENT_MODES
    if dials and server.scheme == "http" and not is_loopback(server.hostname or ""):
        raise InputError(f"the API key would go to {server.hostname} in clear; give WANDB_BASE_URL an https:// address")
    try:
        import wandb
    except ModuleNotFoundError as error:
        if error.name != "wandb":
            raise
        raise InputError("the wandb client is not installed; `pip install './python[wandb]'` adds it") from None
    return wandb


def without_secrets(setting: Any, name: str = "") -> Any:
    """A run's settings, as others may read them."""
    if isinstance(setting, dict):
        return {key: without_secrets(value, name if name == "headers" else key) for key, value in setting.items()}
    if isinstance(setting, list):
        return [without_secrets(item, name) for item in setting]
    if isinstance(setting, str):
        return HIDDEN if name == "headers" or is_secret_name(name) else hide(setting)
    return setting


class Publisher:
    """W&B's history only grows, so a step that is played again after a roll-back keeps its first figures there.

    Each row's W&B step is its position. The service thus knows which rows it has, whichever machine sent them.
    """

    def __init__(self, run: Any, folder: Path) -> None:
        self.run, self.folder = run, folder
        self.position: int = run.step
        self.diagnoses = {key for key in list(run.summary.keys()) if key.startswith("diagnoses/")}
        run.define_metric("step")
        for prefix in ("train", "eval"):
            run.define_metric(f"{prefix}/*", step_metric="step")

    @classmethod
    @contextlib.contextmanager
    def open(cls, folder: Path, notice: Notice) -> Iterator[Self]:
        wandb, root = load_client(), Path(os.environ.get("WANDB_DIR") or folder)
        (root / "wandb").mkdir(parents=True, exist_ok=True)
        with (root / "wandb" / f"troupe-{notice.id}.lock").open("w") as lock:
            # The command of a learner that was killed may still be sending. Some file systems have no locks.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            run = wandb.init(
                project=notice.project,
                entity=notice.entity,
                name=notice.name or os.environ.get("WANDB_NAME") or folder.resolve().name,
                id=notice.id,
                resume="allow",
                dir=root,
                settings=wandb.Settings(console="off", silent=True, save_code=False, x_save_requirements=False),
            )
            settings = tomllib.loads((folder / "run.toml").read_text("utf-8"))
            run.config.update(without_secrets(settings), allow_val_change=True)
            place = f"offline, in {Path(run.dir).parent}" if run.offline else run.url or "disabled"
            # Whoever reads this may have died.
            with contextlib.suppress(OSError):
                os.write(1, f"Weights & Biases: {hide(place)}\n".encode())
            yield cls(run, folder)

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            if row.position >= self.position:
                self.run.log({"step": row.step} | row.values, step=row.position, commit=True)
                self.position = row.position + 1
        stored = read_json(self.folder / "diagnoses.json") or {"diagnoses": []}
        found = {f"diagnoses/{diagnosis['cause']}": diagnosis for diagnosis in stored["diagnoses"]}
        for key in sorted(found.keys() - self.diagnoses):
            text = self.run.summary[key] = hide("At step {step}, {problem}. {advice}".format_map(found[key]))
            self.run.alert(f"Troupe: {found[key]['cause']}", text, level="WARN")
        for key in self.diagnoses - found.keys():
            del self.run.summary[key]
        self.diagnoses = set(found)

    def finish(self, state: str) -> None:
        # Until then, the file is of a shorter run.
        comparison = read_json(self.folder / "comparison.json") if state == "finished" else None
        overall = comparison["overall"] if comparison else {}
        for table in ("rewards", "lift"):
            for policy, estimate in overall.get(table, {}).items():
                self.run.summary[f"comparison/{table}/{policy}"] = estimate["mean"]
                self.run.summary[f"comparison/{table}/{policy}_interval"] = estimate["interval"]
        if state == "stopped":
            self.run.mark_preempting()
        self.run.finish(exit_code=EXIT_CODES.get(state, 1))
