#!/bin/sh
# Puts another project's tests into a folder, which appears only once it is whole.
#   fetch.sh FOLDER git OWNER/NAME COMMIT PATHS
#   fetch.sh FOLDER sdist NAME VERSION
#   fetch.sh FOLDER debian NAME VERSION SHA256
set -eu
folder=$1 kind=$2 name=$3 version=$4
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch/tests" "$(dirname "$folder")"

case $kind in
git)
    git init --quiet --bare "$scratch/git"
    git -C "$scratch/git" fetch --quiet --depth 1 "https://github.com/$name" "$version"
    git -C "$scratch/git" archive "$version" "$5" | tar -x -C "$scratch/tests"
    ;;
sdist)
    pip download --quiet --no-deps --no-binary "$name" --dest "$scratch" "$name==$version"
    tar -xf "$scratch"/*.tar.gz -C "$scratch/tests" --strip-components 1 --wildcards '*/tests'
    ;;
debian)
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    archive=${name}_$version.orig.tar.xz
    letter=$(printf %.1s "$name")
    curl --fail --silent --show-error --location --output "$scratch/$archive" \
        "${DEBIAN_MIRROR:-$mirror}pool/main/$letter/$name/$archive"
    echo "$5 $scratch/$archive" | sha256sum --check --quiet
    tar -xf "$scratch/$archive" -C "$scratch/tests" --strip-components 2 \
        --wildcards --no-wildcards-match-slash '*/test'
    ;;
esac
mv "$scratch/tests" "$folder"
