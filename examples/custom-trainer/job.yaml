# The service needs PACELINE_ALLOW_USER_CODE=true.
name: mixup
code: ./mixup.py
trainer: {kind: custom, factory: "mixup:Mixup", args: {alpha: 0.4}}
data: {train: "builtin:digits"}
resources: {devices: 2}
