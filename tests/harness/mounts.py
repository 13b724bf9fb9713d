"""Small disks, which only the processes of one test see."""

import os
import subprocess

import pytest

PRIVATE = ["unshare", "--mount", *([] if os.getuid() == 0 else ["--map-root-user"]), "sh", "-c"]


def after(mounts):
    """The start of a command that runs in a mount namespace of its own."""
    if subprocess.run([*PRIVATE, mounts], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    return [*PRIVATE, f'{mounts} && exec "$@"', "sh"]
