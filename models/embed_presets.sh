#!/usr/bin/env bash
# Prints the C++ source of AllPresets(), for the JSON files given.
set -euo pipefail

echo '#include "dtensor/models/presets.h"'
echo 'namespace dtensor {'
echo 'absl::Span<const Preset> AllPresets() {'
echo '  static constexpr Preset kPresets[] = {'
for file in "$@"; do
  printf '{"%s", R"preset(%s\n)preset"},\n' "$(basename "$file" .json)" "$(cat "$file")"
done
echo '  };'
echo '  return kPresets;'
echo '}}'
