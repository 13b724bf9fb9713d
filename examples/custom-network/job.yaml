# The service needs PACELINE_ALLOW_USER_CODE=true.
name: gated
code: ./gated.py
trainer:
  kind: supervised
  network: {factory: "gated:build", args: {width: 128}}
data: {train: "builtin:digits"}
