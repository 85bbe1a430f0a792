# A new user's first commands, on each system. .ci/run has the whole test suite.
name: platforms
on: [push, pull_request]
permissions:
  contents: read
jobs:
  first-run:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --constraint constraints.txt .
      # A runner's virtual Apple GPU has too little memory to rely on.
      - run: nanoglu train --device cpu --steps 20 --max-bytes 1000000 --out run
      - run: nanoglu train --resume run --steps 25
      - run: nanoglu sample run --device cpu --prompt "def " --max-new-tokens 20
      - run: nanoglu eval run --device cpu
