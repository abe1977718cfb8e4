# For .github/workflows/. The repository holds trtbuild.toml, the model, its range file,
# traffic.csv with recent shapes, and requirements.txt, which pins trtbuild and tensorrt-rtx.
name: engines
on: [push, pull_request]

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      engines: ${{ steps.list.outputs.engines }}
    steps:
      - uses: actions/checkout@v4
        with: { lfs: true }
      - uses: actions/setup-python@v5
        with: { python-version: "3.12", cache: pip }
      - run: pip install -r requirements.txt
      - run: trtbuild ranges covers shape_range_info.pbtxt traffic.csv --markdown "$GITHUB_STEP_SUMMARY"
      - id: list
        run: |
          trtbuild sync --list > engines.json
          echo "engines=$(jq -c . engines.json)" >> "$GITHUB_OUTPUT"

  build:
    needs: list
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        engine: ${{ fromJSON(needs.list.outputs.engines) }}
    steps:
      - uses: actions/checkout@v4
        with: { lfs: true }
      - uses: actions/setup-python@v5
        with: { python-version: "3.12", cache: pip }
      - run: pip install -r requirements.txt
      - uses: actions/cache@v4
        with:
          path: .trtbuild-cache
          key: trtbuild-${{ matrix.engine.key }}
      - run: trtbuild sync "$ENGINE" --markdown "$GITHUB_STEP_SUMMARY"
        env:
          ENGINE: ${{ matrix.engine.name }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.engine.name }}
          path: build/
