"""Python that takes more than it should. Each piece stops by itself at a small bound, and then waits to be killed."""

WAIT = "\nimport time; time.sleep(40)"

MEMORY = "held = [b'x' * 10_000_000 for _ in range(30)]" + WAIT
PROCESSES = "import subprocess\nchildren = [subprocess.Popen(['sleep', '40']) for _ in range(150)]" + WAIT
THREADS = "import threading, time\nfor _ in range(150): threading.Thread(target=time.sleep, args=[40]).start()"


def files(folder, megabytes=300):
    """Each is closed at once."""
    return f"""
import os, pathlib
(folder := pathlib.Path(os.path.expandvars("{folder}"))).mkdir(exist_ok=True)
for number in range({megabytes}):
    (folder / str(number)).write_bytes(bytes(10**6)){WAIT}
"""


def cores(seconds):
    """Four processes spin for so long. It prints the cores that they got, and those that it sees."""
    return f"""
import os, time
began = time.monotonic()
for _ in range(4):
    if not os.fork():
        while time.monotonic() < began + {seconds}:
            pass
        os._exit(0)
for _ in range(4):
    os.wait()
print(sum(os.times()[2:4]) / (time.monotonic() - began), len(os.sched_getaffinity(0)))
"""
