"""Numbered jobs in an Optuna study, each finished once however many workers share it or die."""

import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import optuna
from optuna.storages import RDBStorage, RetryHeartbeatStaleTrialCallback
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import IntegrityError, ProgrammingError, SQLAlchemyError

from ..errors import UserError, format_parameter
from ..storage.locks import create_lock

DATABASE_FILE = "study.db"
MAX_RESTARTS = 2
"""Of a job whose worker died. A job that itself kills its worker is then left as failed."""
_GRACE_HEARTBEATS = 4
_MAX_ERROR_LENGTH = 500
_RUNNING_POLL_SECONDS = 0.5
_IDLE_POLL_SECONDS = 0.2


class StudyStorage:
    """The studies of one sweep, in a local SQLite file or at a storage URL."""

    def __init__(self, directory: Path, url: str | None, heartbeat: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        # SQLite has no row locks, so workers on one machine acquire trials under a file lock.
        self._lock = create_lock(directory / ".lock")
        self._retry = RetryHeartbeatStaleTrialCallback(max_retry=MAX_RESTARTS)
        with self._lock:
            self.storage = self._connect(url or f"sqlite:///{(directory / DATABASE_FILE).absolute()}", heartbeat)

    @classmethod
    def open_existing(cls, directory: Path, url: str | None, heartbeat: int) -> Self | None:
        """Return None instead of creating a local file."""
        return cls(directory, url, heartbeat) if url or (directory / DATABASE_FILE).exists() else None

    def _connect(self, url: str, heartbeat: int, retry_count: int = 5) -> RDBStorage:
        engine_options = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {"pool_pre_ping": True}
        try:
            return RDBStorage(
                url,
                engine_kwargs=engine_options,
                heartbeat_interval=heartbeat,
                grace_period=_GRACE_HEARTBEATS * heartbeat,
                heartbeat_stale_trial_callback=self._retry,
            )
        except (SQLAlchemyError, ImportError, ValueError, AssertionError) as error:
            if retry_count and isinstance(error, IntegrityError | ProgrammingError | AssertionError):
                time.sleep(1)  # Another machine is creating the tables.
                return self._connect(url, heartbeat, retry_count - 1)
            reason = str(getattr(error, "orig", error)).partition("\n")[0]
            raise UserError(
                f"Could not open the sweep's storage ({reason}). Check {format_parameter('storage')}."
            ) from error

    def open_study(self, name: str, pruner: optuna.pruners.BasePruner | None = None) -> optuna.Study:
        return optuna.create_study(
            storage=self.storage, study_name=name, direction="maximize", pruner=pruner, load_if_exists=True
        )

    def list_names(self) -> list[str]:
        return optuna.get_all_study_names(self.storage)

    def retry_failed_jobs(self, study: optuna.Study, is_each_required: bool) -> None:
        """Queue the failed jobs again if all failed or each is required. The cause may have been temporary."""
        with self._lock:
            trials = study.get_trials(deepcopy=False)
            is_idle = all(trial.state.is_finished() for trial in trials)
            if (is_each_required and is_idle) or all(trial.state == TrialState.FAIL for trial in trials):
                enqueue_retry = RetryHeartbeatStaleTrialCallback()
                for trial in get_latest_trials(study):
                    if trial.state == TrialState.FAIL:
                        enqueue_retry(study, trial)

    def read_trials(self, name: str) -> list[FrozenTrial]:
        """Return the trials of the study `name`, without creating it."""
        return self.open_study(name).get_trials() if name in self.list_names() else []

    def run_pending_trials(
        self,
        study: optuna.Study,
        job_count: int,
        job: Callable[[optuna.Trial, int], float],
        deadline: float = float("inf"),
        on_job_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Run jobs 0 to `job_count` − 1, starting none after `deadline`, and wait for other workers' jobs.

        A job's index is its trial's rank among first attempts, on which all workers agree. A failure is
        recorded in the trial's `error`.
        """

        def run_attempt(trial: optuna.Trial) -> float:
            self._lock.release()
            return self._run_job(study, trial, job_count, job)

        monitored: set[int] = set()
        was_idle = False
        while True:
            try:
                self._lock.acquire()
                optuna.storages.fail_stale_trials(study)
                trials = study.get_trials(deepcopy=False)
                has_new_jobs = len(_get_first_attempts(trials)) < job_count and time.monotonic() < deadline
                if has_new_jobs or any(trial.state == TrialState.WAITING for trial in trials):
                    # A worker that was only paused may find that its trial has been given to another.
                    with suppress(optuna.exceptions.UpdateFinishedTrialError):
                        study.optimize(run_attempt, n_trials=1, catch=(Exception,))
                    on_job_end()
                    continue
            finally:
                self._lock.release(force=True)

            running = {trial._trial_id for trial in trials if trial.state == TrialState.RUNNING}
            if was_idle and not running:
                return
            for trial_id in running - monitored:  # Without a first heartbeat, a trial would never go stale.
                self.storage.record_heartbeat(trial_id)
            # Poll twice: a dead worker's trial is marked as failed shortly before it is queued again.
            monitored = monitored | running
            was_idle = not running
            time.sleep(_RUNNING_POLL_SECONDS if running else _IDLE_POLL_SECONDS)

    def _run_job(
        self, study: optuna.Study, trial: optuna.Trial, job_count: int, job: Callable[[optuna.Trial, int], float]
    ) -> float:
        """Run the job of which `trial` is an attempt, and record the job's index and any error in `trial`."""
        trials = study.get_trials(deepcopy=False)
        current = next(other for other in trials if other.number == trial.number)
        first_attempt_number = _get_first_attempt_number(current)
        job_index = sum(other.number < first_attempt_number for other in _get_first_attempts(trials))
        if job_index >= job_count and "job" not in current.user_attrs:  # Another worker took the last one.
            trial.set_user_attr("surplus", True)
            raise RuntimeError
        trial.set_user_attr("job", job_index)

        try:
            return job(trial, job_index)
        except KeyboardInterrupt:
            enqueue_retry = RetryHeartbeatStaleTrialCallback()
            enqueue_retry(study, self.storage.get_trial(trial._trial_id))
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the model, and Optuna puts them in a cycle.
            if not isinstance(error, optuna.TrialPruned):
                message = f"{type(error).__name__}: {error}"
                trial.set_user_attr("error", message[:_MAX_ERROR_LENGTH])
            raise


def _get_first_attempt_number(trial: FrozenTrial) -> int:
    first = RetryHeartbeatStaleTrialCallback.retried_trial_number(trial)
    return trial.number if first is None else first


def _get_first_attempts(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    return [
        trial
        for trial in trials
        if _get_first_attempt_number(trial) == trial.number and "surplus" not in trial.user_attrs
    ]


def get_latest_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Return the latest attempt at each job, in the jobs' order."""
    latest = {trial.user_attrs["job"]: trial for trial in study.get_trials(deepcopy=False) if "job" in trial.user_attrs}
    return [latest[number] for number in sorted(latest)]
