name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: python:3.11-bookworm
      # The tests make namespaces for the sandbox, check that orphans are gone, and sum gradients in shared memory.
      options: --privileged --init --shm-size 2g
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-version: 2.9.0-0
          init-shell: none
      - run: .ci/run ${{ github.event_name == 'schedule' && 'test-thorough' || '' }}
