name: test
on:
  push:
    branches: [main]
  pull_request:
  # The long suite runs each week, on request, and before a release.
  schedule:
    - cron: "0 3 * * 0"
  workflow_dispatch:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ matrix.targets == 'test-long' && 180 || 90 }}
    strategy:
      fail-fast: false
      matrix:
        targets:
          - lint test-unit test-simulation test-packaging
          - test-ray test-frameworks
          - test-e2e
          - test-steering
          - test-long
        exclude:
          - targets: ${{ (github.event_name == 'pull_request' || (github.event_name == 'push' && github.ref_type == 'branch')) && 'test-long' || '' }}
    env:
      RLPLACEMENT_TEST_BACKEND: kind
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds the last release from the history.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-go@v5
        with:
          go-version: stable
          cache: false
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for seven nodes, and allow the tests' own namespaces
        run: |
          sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
          sudo sysctl fs.inotify.max_user_instances=1024 fs.inotify.max_user_watches=1048576
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make setup
      # Without root, a test can't reach out of its network namespace to install this.
      - if: matrix.targets == 'test-long'
        run: .venv/bin/python -m tests.ray_versions
      - run: make ${{ matrix.targets }}
