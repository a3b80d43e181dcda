"""Drives headless Chromium over its DevTools pipe."""

import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from typing import Any

import pytest

_PATIENCE_S = 30.0
_FLAGS = (
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--remote-debugging-pipe",
)
# Chromium takes the pipe on descriptors 3 and 4, which Popen cannot assign.
_WITH_PIPE = ("sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh")


class Browser:
    """One tab, which reaches loopback only. Skips the test if there is no Chromium."""

    def __init__(self) -> None:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        if program is None:
            pytest.skip("no chromium on PATH; scripts/install-test-tools installs it when run as root")
        self._profile = tempfile.mkdtemp(prefix="kvt-chromium-")
        self._process = subprocess.Popen(
            [*_WITH_PIPE, program, *_FLAGS, f"--user-data-dir={self._profile}", "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            env=os.environ | {"TMPDIR": self._profile},
        )
        self._unread, self._calls = b"", 0
        self._tab: dict[str, str] = {}
        try:
            target = self.call("Target.createTarget", url="about:blank")["targetId"]
            self._tab = self.call("Target.attachToTarget", targetId=target, flatten=True)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, **params: Any) -> dict[str, Any]:
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params} | self._tab
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._calls:
            pass
        assert "error" not in reply, f"{method}: {reply['error']}"
        return reply["result"]

    def evaluate(self, expression: str) -> Any:
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def open(self, url: str) -> str:
        failure = self.call("Page.navigate", url=url).get("errorText")
        assert not failure, f"{url}: {failure}"
        return self.text()

    def text(self, containing: str = "") -> str:
        """The visible text, once the page has loaded, is not `aria-busy`, and shows `containing`."""
        deadline = time.monotonic() + _PATIENCE_S
        settled = "document.readyState == 'complete' && document.body.ariaBusy != 'true'"
        while True:
            ready, text = self.evaluate(f"[{settled}, document.body?.innerText]")
            if ready and containing in text:
                return text
            assert time.monotonic() < deadline, f"the page did not settle on {containing!r}; it shows {text!r}"
            time.sleep(0.02)

    def enter(self, text: str) -> str:
        """Types into whatever has the focus, and presses Enter."""
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)
        return self.text()

    def close(self) -> None:
        with suppress(ProcessLookupError), self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
        shutil.rmtree(self._profile, ignore_errors=True)

    def _receive(self) -> dict[str, Any]:
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE_S)[0], "Chromium does not answer"
            received = self._process.stdout.read(1 << 16)
            assert received, "Chromium exited"
            self._unread += received
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


def page_text(url: str) -> str:
    """The page's visible text once it has rendered."""
    with closing(Browser()) as browser:
        return browser.open(url)
