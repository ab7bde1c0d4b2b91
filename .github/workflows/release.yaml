# A tag such as v0.1.0 builds the package, the chart and the image, all with that version.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    uses: ./.github/workflows/test.yaml
  release:
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Check that the tag is the project's version
        run: |
          make setup
          version=$(.venv/bin/python -c 'from rlplacement.version import __version__; print(__version__)')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "The tag is $GITHUB_REF_NAME, but operator/rlplacement/version.py says $version." >&2
            exit 1
          fi
          printf 'VERSION=%s\nIMAGE=%s\n' "$version" "ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
      - name: Package
        run: .venv/bin/uv build --out-dir dist
      - name: Chart, which names the image of this release
        run: |
          sed -i "s|repository: localhost/rlplacement|repository: $IMAGE|" charts/rlplacement/values.yaml
          helm package charts/rlplacement --destination dist
      - name: Image
        run: >-
          docker buildx build --platform linux/amd64,linux/arm64 --push --tag "$IMAGE:$VERSION"
          --label "org.opencontainers.image.version=$VERSION"
          --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
      - name: Release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --generate-notes --verify-tag
