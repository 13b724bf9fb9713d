"""What of a code folder is sent: no credentials, nothing from outside it, and all that the script needs."""

import json
import re
import subprocess
import warnings

import pytest

from paceline.formats.files.code_folder import EMPTY_MARK, LeftBehindWarning, list_code, loose_code
from tests.core.test_replacing import download
from tests.e2e.commands import folder_of
from tests.harness.compose import program

HEADING = "-----BEGIN {}PRIVATE KEY-----"
KEY = f"{HEADING.format('OPENSSH ')}\n{'bm90IGEga2V5' * 6}\n"
BY_NAME = [
    *(".env", ".env.local", "deploy/prod.env", ".envrc", ".netrc", ".aws/credentials", ".ssh/config", "id_ed25519"),
    *("tls/server.key", "key.pem", "kaggle.json", "client_secret_1.json", ".streamlit/secrets.toml", "hf_token.txt"),
]
BY_CONTENT = {
    "my-server": KEY,
    "notes.yaml": f"host: a\nkey: |\n  {KEY.replace(chr(10), chr(10) + '  ')}",
    "shop-4f2a.json": json.dumps({"type": "service_account", "private_key": "x"}),
    "aws.ini": f"[default]\naws_secret_access_key = {'x' * 40}",
    "t": f"hf_{'x' * 34}\n",
}
HARMLESS = {
    **dict.fromkeys([".env.example", ".env.sample", "env.py", "environment.yml", "id_rsa.pub", "secrets.py"], "A="),
    **dict.fromkeys(["tokens.txt", "tokenizer.json", "envs/maze.py", "credentials.py", "keys.json"], "a"),
    "ca.pem": "-----BEGIN CERTIFICATE-----\nAAAA",
    "reader.py": f"assert text.startswith('{HEADING.format('')}')",
}


def sent(folder, find=lambda folder: [entry.name for entry in list_code(folder)]):
    """The names that go, and those that the warnings name."""
    with warnings.catch_warnings(record=True, action="always", category=LeftBehindWarning) as caught:
        names = set(find(folder))
    return names, {name for each in caught for name in re.search(r": (.*)\. To send", str(each.message))[1].split(", ")}


def test_credentials_stay_behind_and_are_named_and_their_lookalikes_go(tmp_path):
    folder = folder_of(dict.fromkeys(BY_NAME, "x") | BY_CONTENT | HARMLESS, tmp_path)
    assert sent(folder) == (set(HARMLESS), {*BY_NAME, *BY_CONTENT})


def test_only_its_own_name_in_pacelineignore_sends_a_credential(tmp_path):
    files = dict.fromkeys([".env", "a/.env.prod", ".aws/credentials", "kaggle.json", ".netrc", ".git/config"], "x")
    rules = {".gitignore": "!.netrc\n.aws/", ".pacelineignore": "!*/\n!*.json\n!.env\n!.aws/credentials"}
    assert sent(folder_of(files | rules, tmp_path)) == (
        {*rules, ".env", ".aws/credentials"},
        {"a/.env.prod", "kaggle.json", ".netrc"},
    )


def test_links_that_lead_out_stay_behind_unless_they_are_asked_for(tmp_path):
    outside = folder_of({"private.txt": "x", "lib/a.py": "x", "lib/.env": "x"}, tmp_path)
    folder = folder_of({"train.py": "x", ".env": "x"}, tmp_path)
    links = {
        "file": outside / "private.txt",
        "lib": outside / "lib",
        "twice": "file",
        "in.py": "train.py",
        "cfg": ".env",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    (outside / "lib/further").symlink_to("../private.txt")
    assert sent(folder) == ({"train.py", "in.py"}, {".env", "cfg", "file", "lib", "twice"})
    (folder / ".pacelineignore").write_text("!lib\n/.env\ncfg\nfile\ntwice")
    assert sent(folder) == ({".pacelineignore", "train.py", "in.py", "lib/a.py"}, {"lib/.env", "lib/further"})


@pytest.mark.parametrize("given", [".", "*"])
def test_a_trainers_code_leaves_the_same_behind(tmp_path, given):
    folder = folder_of({"net.py": "x", "id_rsa": "x", "a.json": BY_CONTENT["shop-4f2a.json"], "b.key": "x"}, tmp_path)
    (folder / ".pacelineignore").write_text("!b.key")
    (folder / "link.txt").symlink_to(folder_of({"private.txt": "x"}, tmp_path) / "private.txt")
    assert sent(folder / given, lambda path: loose_code([path])) == (
        {"net.py", "b.key"},
        {"id_rsa", "a.json", "link.txt"},
    )


def test_what_git_tracks_is_sent_unless_pacelineignore_excludes_it(tmp_path):
    tracked = ["pkg/data/__init__.py", "pkg/data/big.bin", "kept.log", ".env"]
    files = dict.fromkeys([*tracked, "pkg/data/cache.npy", "pkg/data/more/x", "other.log"], "x")
    folder = folder_of(files | {".gitignore": "data/\n*.log\n.env", ".pacelineignore": "*.bin"}, tmp_path)
    subprocess.run([program("git"), "init", "--quiet", "--template="], cwd=folder, check=True)
    subprocess.run([program("git"), "add", "--force", *tracked], cwd=folder, check=True)
    assert sent(folder) == ({".gitignore", ".pacelineignore", "pkg/data/__init__.py", "kept.log"}, {".env"})
    assert sent(folder / "pkg") == ({"data/__init__.py"}, set())


def test_a_folder_with_nothing_to_send_is_marked_unless_it_is_ignored(tmp_path):
    folder = folder_of({".gitignore": "*.log\ndata/", "logs/old.log": "x"}, tmp_path)
    for name in ("a/b", "data"):
        (folder / name).mkdir(parents=True)
    assert sent(folder)[0] == {".gitignore", f"a/b/{EMPTY_MARK}", f"logs/{EMPTY_MARK}"}


def test_a_download_stays_behind_unless_it_was_changed_or_is_asked_for(tmp_path):
    folder = folder_of({"train.py": "x"}, tmp_path)
    download({"workdir/model.pt": b"1", "config.json": b"2", "empty": b""}, folder / "model")
    download({"a.pt": b"3", "notes.txt": b"4", "train.py": b"x"}, folder)  # scripts often save their own source
    download({"workdir/model.pt": b"5"}, folder / "model")
    (folder / "notes.txt").write_text("mine")
    assert sent(folder) == ({"train.py", "notes.txt"}, {"model", "a.pt"})
    (folder / ".pacelineignore").write_text("!model")
    assert sent(folder) == (
        {".pacelineignore", "train.py", "notes.txt", "model/workdir/model.pt", "model/config.json", "model/empty"},
        {"a.pt"},
    )
