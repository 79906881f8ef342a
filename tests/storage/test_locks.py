"""Network file systems without `flock`."""

import fcntl
import os

import pytest
from helpers import FAST_SETTINGS, format_set_options

from czsl_cache.storage import locks


@pytest.fixture(params=[None, 37, 95, 524])
def flock_errno(request, monkeypatch):
    def raise_os_error(*_):
        raise OSError(request.param, os.strerror(request.param))

    if request.param:
        monkeypatch.setattr(fcntl, "flock", raise_os_error)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)


def test_commands_work_and_a_locked_run_directory_is_refused(
    cli, dataset_directory, tiny_backbone, tmp_path, flock_errno
):
    assert (
        cli.run_json("extract", "--data", dataset_directory, "--backbone", tiny_backbone, "--for", "csp")[0]["encoded"]
        == 96
    )
    train = ["train", "--head", "csp", *format_set_options(FAST_SETTINGS["csp"]), "--out", "run"]
    with locks.create_lock(tmp_path / "run/.lock"):
        assert "Another process" in cli.get_refusal(*train)
    assert cli.run_json(*train)["epoch"] in (1, 2)
    assert len(cli.run_json("sweep", "--head", "zeroshot", "--trials", 2)["trials"]) == 2


@pytest.mark.parametrize("flock_errno", [37], indirect=True)
def test_the_lease_of_a_process_killed_on_another_host_expires(tmp_path, flock_errno):
    with locks.create_lock(tmp_path / "lock") as lock:
        marker = (tmp_path / lock.lock_file).read_text()
    (tmp_path / lock.lock_file).write_text(marker.replace(os.uname().nodename, "another-host"))
    with locks.create_lock(tmp_path / "lock", blocking=False) as lock:
        assert lock.is_locked
