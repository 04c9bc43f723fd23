"""How quickly the worklist of a large folder opens."""

import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import psutil

from .browser import browser_tab


def _copy(study: Path, folder: Path, number: int) -> None:
    """It gets a time and a title of its own, and so an identifier."""
    created = datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(hours=number)
    with closing(sqlite3.connect(shutil.copytree(study, folder) / "study.db")) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        database.execute("UPDATE study SET title = ?, created = ?", (f"Patient {number}", created.isoformat()))


def worklist(study: Path, studies: int = 2000, rounds: int = 5) -> dict[str, Any]:
    """Milliseconds until a browser shows rows of that many copies of a study: as the server starts, and later."""
    with tempfile.TemporaryDirectory() as scratch, browser_tab() as tab:
        for number in range(studies):
            _copy(study, Path(scratch) / f"bed-{number % 16}" / str(number), number)

        def ms_until(shown: str) -> int:
            return round(float(tab.wait_for_function(f"() => {shown} && performance.now()", timeout=0).json_value()))

        whole = f"document.querySelector('#detail')?.textContent === '{studies} examinations'"
        command = [sys.executable, "-m", "hanet.cli", "review", scratch, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr is not None
                tab.goto(re.findall(r"http://\S+", server.stderr.readline())[0])
                starting = {"first rows": ms_until("document.querySelector('#studies li')"), "all": ms_until(whole)}
                later = []
                for _ in range(rounds):
                    tab.reload()
                    later.append(ms_until(whole))
                memory = psutil.Process(server.pid).memory_info().rss
            finally:
                server.terminate()
    return {"studies": studies, "ms_at_start": starting, "ms_later": later, "memory_mb": round(memory / 1e6)}
