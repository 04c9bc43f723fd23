"""How quickly the reading station answers, on a study with thousands of findings."""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .browser import browser_tab

# From the browser's receipt of the action to the frame after the one in which its result is there.
_TIMER = """(done) => {
    window.answer = new Promise((resolve) => {
        const listening = new AbortController();
        const begin = async ({ timeStamp }) => {
            listening.abort();
            do await new Promise(requestAnimationFrame);
            while (!document.querySelector(done) || document.querySelector("#picture")?.complete === false);
            setTimeout(() => resolve(performance.now() - timeStamp));
        };
        const options = { capture: true, signal: listening.signal };
        for (const kind of ["keydown", "click", "change"]) addEventListener(kind, begin, options);
    });
}"""


def _actions(tab: Any) -> dict[str, tuple[Callable[[int], object], str]]:
    """Each with a selector that matches once its result shows."""

    def key(name: str) -> Callable[[int], object]:
        return lambda turn: tab.keyboard.press(name)

    def choice(label: str, *values: str) -> Callable[[int], object]:
        return lambda turn: tab.get_by_label(label).select_option(values[turn % 2])

    keys = {"next finding": "j", "step": "ArrowRight", "confirm": "c", "dismiss": "d", "undo": "u", "zoom": "+"}
    return {name: (key(pressed), "#stage") for name, pressed in keys.items()} | {
        "filter": (choice("Filter by mark", "unmarked", "all"), "#findings li"),
        "order": (choice("Order of the findings", "time", "score"), "#findings li"),
        "timeline": (
            lambda turn: tab.mouse.click(100 + 90 * turn, tab.locator("#whole").bounding_box()["y"] + 9),
            "#stage",
        ),
        "top 100, and back": (key("t"), "#grid button, #stage"),
    }


def station(study: Path, rounds: int = 10) -> dict[str, Any]:
    """Milliseconds for each action and for a reload, with the browser on the server's cores. It marks a copy."""
    with tempfile.TemporaryDirectory() as scratch, browser_tab() as tab:
        copy = shutil.copytree(study, Path(scratch) / "study")
        command = [sys.executable, "-m", "hanet.cli", "review", str(copy), "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr is not None
                tab.goto(re.findall(r"http://\S+", server.stderr.readline())[0])
                findings, taken = tab.locator("#findings-heading").inner_text(), dict[str, list[float]]()
                for name, (act, done) in _actions(tab).items():
                    for turn in range(rounds):
                        time.sleep(0.5 if turn else 1.5)  # Or two letters would be taken for a word.
                        tab.evaluate(_TIMER, done)
                        act(turn)
                        taken.setdefault(name, []).append(tab.evaluate("answer"))
                for _ in range(rounds):
                    tab.reload()
                    shown = "document.querySelector('#findings li') && performance.now()"
                    taken.setdefault("reload", []).append(tab.wait_for_function(f"() => {shown}").json_value())
            finally:
                server.terminate()
    times = {name: {"median": round(statistics.median(ms)), "worst": round(max(ms))} for name, ms in taken.items()}
    return {"findings": int(findings.split()[1]), "ms": times}
