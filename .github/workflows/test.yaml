name: test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        targets:
          - quick test-packaging
          - test-ray test-frameworks
          - test-e2e
          - test-steering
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
      - if: contains(matrix.targets, 'test-ray')
        run: .venv/bin/python -m tests.ray_versions
      - run: make ${{ matrix.targets }}
