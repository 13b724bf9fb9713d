# SkyPilot's task for one worker. docs/clouds.md says how to use it.
resources:
  accelerators: L4:1
  use_spot: true
  # So that the machine goes even if the pool's process is not there to remove it.
  autostop: {idle_minutes: 5, down: true}

envs:
  PACELINE_URL: null
  PACELINE_WORKER_COMMAND: null

secrets:
  PACELINE_WORKER_TOKEN: null

# Paceline's source, less what git ignores. Run the pool in the root of a checkout.
workdir: .

setup: |
  command -v uv || pip install uv
  uv venv --clear --python 3.12 ~/paceline
  uv pip install --python ~/paceline --constraint constraints.txt '.[cuda]'

run: |
  . ~/paceline/bin/activate
  eval "exec $PACELINE_WORKER_COMMAND"
