# Runs on a self-hosted machine, so only events that take write access may start it.
# Never add pull_request, pull_request_target or workflow_run. See docs/hardware.md.
name: Hardware

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# There is one card, and a second run would spoil the first one's figures.
concurrency:
  group: hardware

jobs:
  connectx:
    # Forks do not inherit the variable, so their pushes do not wait for a runner.
    if: vars.CONNECTX_DEVICE != '' && github.ref == 'refs/heads/main'
    runs-on: [self-hosted, linux, connectx]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: scripts/test-hardware --report hardware-report.md
        env:
          MLX5_DIRECT_TEST_DEVICE: ${{ vars.CONNECTX_DEVICE }}
      - if: ${{ !cancelled() && hashFiles('hardware-report.md') != '' }}
        run: cat hardware-report.md >>"$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: hardware-report
          path: hardware-report.md
