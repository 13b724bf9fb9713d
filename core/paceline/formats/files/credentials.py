"""Which files look like credentials, by their names or by what they hold."""

import re
from pathlib import Path

_SETTINGS = r"\.(json|ya?ml|toml|ini|cfg|conf|txt|csv)"
_FILES = (
    r"\.env([._-].*|rc)?|.+\.env(\.local)?",
    r"[._]netrc|\.(pgpass|pypirc|git-credentials|htpasswd|s3cfg|passwd-s3fs|boto|vault-token|my\.cnf|databrickscfg)",
    r"\.(dockercfg|comet\.config|modal\.toml)|kaggle\.json|rclone\.conf|(.*\.)?kubeconfig|.*\.tfstate(\.backup)?",
    r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.+\.(key|p12|pfx|jks|keystore|ppk|kdbx)",
    rf"\.?(credentials|secrets?)({_SETTINGS})?|.*[._-](credentials|secrets){_SETTINGS}",
    r"(client_secret|service[_-]?account).*\.json|.*_accesskeys\.csv",
    r"\.token|\.?(\w+[_-])?(api[_-]?keys?|(hf|access|auth)[_-]token)(\.txt)?",
    r"(\.aws|\.azure|\.envs|\.gnupg|\.kube|\.secrets|\.ssh|\.config/gcloud)/.+",
    r"\.docker/config\.json|\.config/gh/hosts\.yml|\.dvc/config\.local|\.?huggingface/(token|stored_tokens)",
)
_NAME = re.compile(rf"(.*/)?({'|'.join(_FILES)})", re.IGNORECASE)
_PUBLIC = re.compile(r"(^|[._-])(example|sample|template|tmpl|dist|defaults)(\.|$)|\.pub$", re.IGNORECASE)

_PRIVATE_KEY = rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY( BLOCK)?-----"
_CONTENTS = (
    rb"\A\s*(" + _PRIVATE_KEY + rb"|PuTTY-User-Key-File-)",
    _PRIVATE_KEY + rb"(\s|\\+[rn]){1,80}([A-Za-z0-9+/]{40}|Proc-Type:)",  # code that reads keys has only the heading
    rb"AGE-SECRET-KEY-1[A-Z0-9]{50}",
    rb'(?s)\A\s*\{(?=.*"type"\s*:\s*"(service_account|authorized_user)")(?=.*"(private_key|refresh_token)"\s*:)',
    rb"(?i:aws_secret_access_key)[ \t]*[=:][ \t]*[\"']?[A-Za-z0-9+/]{40}",
    rb"_authToken=[\w.-]{20}",
    rb"\A\s*(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[bp]-)[\w-]{20,300}\s*\Z",
)
_CONTENT = [re.compile(each) for each in _CONTENTS]
_START_BYTES = 1 << 16


def is_credential(path: Path, name: str) -> bool:
    """`name` is its path within the folder that is sent. Only the start of the file is read."""
    if _NAME.fullmatch(name) and not _PUBLIC.search(name.rpartition("/")[2]):
        return True
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if name.lower().endswith(".pem") and (b"PRIVATE KEY" in start or b"-----BEGIN " not in start):
        return True
    return any(each.search(start) for each in _CONTENT)
