import fcntl
import os
import subprocess
import sys
import threading

import pytest

from hanet.edge import HanetError
from hanet.edge.core.locks import is_locked, locked

PLAIN_FLOCK = "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), fcntl.LOCK_EX); print(flush=True); input()"


@pytest.mark.parametrize("name", ["", ".lock"])
def test_the_plain_flock_of_any_release_is_respected_until_its_process_is_killed(name, tmp_path):
    (path := tmp_path / name).touch()
    with subprocess.Popen([sys.executable, "-c", PLAIN_FLOCK, path], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        assert is_locked(path)
        with pytest.raises(HanetError, match="busy"), locked(path, "busy"):
            pass
        holder.kill()
    with locked(path, "busy"):
        assert is_locked(path)
    assert not is_locked(path)


def test_a_folder_is_locked_without_writing_to_it(tmp_path):
    tmp_path.chmod(0o500)
    with locked(tmp_path):
        assert (is_locked(tmp_path), list(tmp_path.iterdir())) == (True, [])


def test_one_who_asks_does_not_seem_to_hold_it(tmp_path):
    fcntl.flock(asking := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_SH)
    assert not is_locked(tmp_path)
    os.close(asking)


def test_without_a_refusal_it_waits(tmp_path):
    fcntl.flock(holder := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    order = []
    threading.Timer(0.1, lambda: (order.append("freed"), os.close(holder))).start()
    with locked(tmp_path):
        assert order == ["freed"]
