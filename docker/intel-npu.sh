#!/bin/sh
# Gives the epcache in the environment $1 the toolchain intel-npu. It runs in the image's build stage.
set -eu
micromamba=micromamba-2.9.0-0.tar.bz2
sha256=8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd

apt-get update -qq
apt-get install -qq --no-install-recommends wine64 bzip2 ca-certificates curl
work=$(mktemp -d)
cd "$work"
curl --fail --silent --show-error --location --remote-name "https://conda.anaconda.org/conda-forge/linux-64/$micromamba"
echo "$sha256  $micromamba" | sha256sum --check --quiet
tar -xjf "$micromamba" bin/micromamba

PATH="$work/bin:$PATH" MAMBA_ROOT_PREFIX="$work/mamba" \
    "$1/bin/epcache" toolchain add intel-npu --platform windows-amd64 --data-dir data
# The data folder is a volume, so the toolchain goes where epcache also looks: into its own environment.
mv data/toolchains "$1/toolchains"
rm -rf "$work"
