"""Small programs that stand where vLLM and a trainer would, and a handle on a real `crosscard run`."""

import contextlib
import os
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from tests.waiting import wait_until

SERVER = """
import http.server, os, socket, sys
class Handler(http.server.BaseHTTPRequestHandler):
    asked = 0
    def do_GET(self):
        Handler.asked += 1
        print("health", status := 200 if Handler.asked > 2 else 503)
        self.send_response(status)
        self.end_headers()
    def log_message(self, *_): pass
print("pid", os.getpid())
http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""

# Binds the sync socket, and starts a daemon that leaves the session and ignores SIGTERM.
TRAINER = """
import os, signal, socket, subprocess, time
listener = socket.socket(socket.AF_UNIX)
listener.bind(os.environ["CROSSCARD_ADDRESS"])
subprocess.run(["sh", "-c", "trap '' TERM INT; sleep 600 &"], start_new_session=True)
try:
    print("pid", os.getpid())
    time.sleep(600)
except KeyboardInterrupt:
    print("saved a checkpoint")
"""


def python(code, *arguments):
    return shlex.join([sys.executable, "-S", "-c", code, *map(str, arguments)])


class Run:
    """Everything that it starts inherits a mark, by which survivors are found wherever they have been re-parented."""

    def __init__(self, folder, *options, env=(), stop=("--stop-timeout", "0.2")):
        self.mark = uuid.uuid4().hex
        self.temporary = folder
        stop = () if "--stop-timeout" in options else stop
        self._files = [folder / f"{self.mark}.{name}" for name in ("out", "err")]
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        with open(self._files[0], "w") as out, open(self._files[1], "w") as err:
            self.launcher = subprocess.Popen(
                [sys.executable, "-m", "crosscard", "run", "--device", "cpu", *stop, *options],
                env=inherited | {"RUN_MARK": self.mark, "TMPDIR": str(folder), **dict(env)},
                cwd=folder,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def out(self):
        return self._files[0].read_bytes().decode()

    @property
    def err(self):
        return self._files[1].read_text()

    def pid(self, role):
        def printed():
            ended = self.launcher.poll() is not None
            found = self.out.partition(f"[{role}] pid ")[2].partition("\n")[0]
            assert found or not ended, f"the run ended before its {role} began"
            return found

        return int(wait_until(printed))

    def survivors(self):
        everyone = psutil.process_iter(["environ"])
        return [process for process in everyone if (process.info["environ"] or {}).get("RUN_MARK") == self.mark]

    def leftovers(self):
        return [*self.survivors(), *filter(Path.is_dir, self.temporary.glob("crosscard-*"))]

    def finish(self, seconds=30):
        status = self.launcher.wait(seconds)
        assert self.leftovers() == []
        return status

    def close(self):
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.launcher.wait()
        for file in self._files:  # pytest shows this if the test has failed
            print(f"The run's std{file.suffix[1:]}:", file.read_bytes()[-4000:].decode(errors="replace"))
