#!/bin/sh
# It follows the worker's log until the worker ends, so the pool learns why one fails.
# An option that names a variable takes its value from the environment, which keeps the token out of `ps`.
exec sky launch --yes --cluster "$PACELINE_PILOT" \
  --env PACELINE_URL --env PACELINE_WORKER_COMMAND --secret PACELINE_WORKER_TOKEN \
  "$(dirname "$0")/worker.yaml"
