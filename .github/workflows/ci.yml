name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  soft-nic:
    runs-on: ubuntu-24.04
    # Debian, because the aarch64 check takes arm64 packages from the host's own apt sources.
    # One release of Rust, because scripts/api reads rustdoc's JSON, whose format changes.
    container: rust:1.95-bookworm
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # For conda-forge's UCX, rdma-core and actionlint.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: rustup component add clippy rustfmt
      - run: .ci/run
