"""Debian's Firefox, driven over WebDriver BiDi. Playwright needs a build of its own."""

import asyncio
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import aiohttp
from live import PATIENCE_S, eventually

KEYS = {"\n": "\ue007", "→": "\ue014", "←": "\ue012"}


class Tab:
    def __init__(self, run, socket):
        self._run, self._socket = run, socket
        self.send("session.new", capabilities={})
        self._context = {"context": self.send("browsingContext.create", type="tab")["context"]}
        self.command("browsingContext.setViewport", viewport={"width": 1440, "height": 900})

    def send(self, method, **params):
        self._run(self._socket.send_json({"id": 1, "method": method, "params": params}))
        answer = self._run(self._socket.receive_json(timeout=PATIENCE_S))
        assert answer["type"] == "success", answer
        return answer["result"]

    def command(self, method, **params):
        return self.send(method, **self._context, **params)

    def evaluate(self, expression):
        answer = self.send("script.evaluate", expression=expression, target=self._context, awaitPromise=True)
        assert answer["type"] == "success", answer
        return answer["result"].get("value")

    def expect(self, selector, text):
        eventually(lambda: text in (self.evaluate(f"document.querySelector({selector!r})?.textContent") or ""))

    def type(self, text):
        actions = [{"type": kind, "value": KEYS.get(key, key)} for key in text for kind in ("keyDown", "keyUp")]
        self.command("input.performActions", actions=[{"type": "key", "id": "keys", "actions": actions}])

    def click(self, selector, text=""):
        find = f"[...document.querySelectorAll({selector!r})].find((e) => e.textContent.includes({text!r}))"
        box = json.loads(eventually(lambda: self.evaluate(f"JSON.stringify({find}?.getBoundingClientRect())")))
        move = {
            "type": "pointerMove",
            "x": round(box["x"] + box["width"] / 2),
            "y": round(box["y"] + box["height"] / 2),
        }
        actions = [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        self.command("input.performActions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])


@contextmanager
def firefox_tab(program, profile):
    async def connect(address):
        session = aiohttp.ClientSession()
        return session, await session.ws_connect(f"{address}/session", max_msg_size=0)

    def run(job):
        """On another thread, since Playwright may have a loop running on this one."""
        return thread.submit(loop.run_until_complete, job).result()

    loop, thread = asyncio.new_event_loop(), ThreadPoolExecutor(1)
    profile.mkdir()
    (profile / "user.js").write_text('user_pref("network.dns.disabled", true);\nuser_pref("network.proxy.type", 0);')
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with (
        (log := profile / "log").open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
    ):
        try:
            address = eventually(lambda: re.search(r"ws://\S+(?=\n)", log.read_text()))[0]
            session, socket = run(connect(address))
            try:
                yield Tab(run, socket)
            finally:
                run(session.close())
        finally:
            process.terminate()
            thread.shutdown()
            loop.close()
