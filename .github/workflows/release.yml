name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions: {}

concurrency: release

jobs:
  test:
    uses: $/.github/workflows/ci.yml
    permissions:
      contents: read

  move-the-major-tag:
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          # GITHUB_TOKEN may not move a tag across a change to a workflow.
          token: ${{ secrets.RELEASE_TOKEN || github.token }}
          persist-credentials: true # For the push.
      - run: python3 tools/release.py "$GITHUB_REF_NAME"
