#!/bin/bash
# Installs the library from the build folder $1, then builds and runs the C++ example against it.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

cmake --install "$1" --component cpp --prefix "$folder/first place" >/dev/null
mv "$folder/first place" "$folder/prefix"
cp -r docs/examples/libtorch "$folder/source"

# Public headers need neither a private one nor a library that only twinmem uses.
if grep -rE '#include.*(detail/|absl/|spdlog/|nlohmann/)' "$folder/prefix/include"; then
  exit 1
fi
cmake -S "$folder/source" -B "$folder/build" -G Ninja -DCMAKE_PREFIX_PATH="$folder/prefix"
cmake --build "$folder/build"
"$folder/build/train" "${TWINMEM_TEST_DEVICE:-emulated}"
