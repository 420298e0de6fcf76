#!/usr/bin/env bash
# Builds a wheel on another platform and runs the engine's tests there, from Debian 12 on x86-64.
#
#     tools/test_platform.sh aarch64|windows|lowest [pytest's arguments]
#
# All need uv. aarch64 needs Debian's qemu-user-static; windows needs its wine64, and micromamba.
# An environment is kept in build/PLATFORM until you delete it. Its wheel is built again only if
# the source has changed.
set -euo pipefail
cd "$(dirname "$0")/.."
platform=${1:?name a platform: aarch64, windows or lowest}
shift
work=$PWD/build/$platform
test_packages=(hatchling pandas pyarrow polars pytest pytest-xdist xgboost-cpu)
tests=(
    tests/{runtime,tree,predict,losses,boosting,ebm,test_fitted.py}
    tests/{explain/test_shapley,formats/test_native,automl/test_search,data/test_bin_edges}.py
)
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

# Each platform has two functions: one sets it up in $work, and the other runs its Python.

set_up_aarch64() {
    mkdir -p "$work"/{lists/partial,debs}
    local apt=(
        apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64
        -oDir::State::Lists="$work/lists" -oDir::State::status=/dev/null -oDir::Cache="$work/debs"
    )
    "${apt[@]}" update
    (cd "$work/debs" && "${apt[@]}" download python3.11-minimal libpython3.11-{minimal,stdlib} \
        libc6 libgcc-s1 libstdc++6 libgomp1 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 \
        libsqlite3-0 libuuid1 libcrypt1)
    for package in "$work"/debs/*.deb; do dpkg -x "$package" "$work/root"; done
    # Python takes this script for its own program, so the processes that it starts are emulated too.
    cat >"$work/root/usr/bin/python" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -L "$work/root" -0 "\$0" "$work/root/usr/bin/python3.11" "\$@"
END
    chmod +x "$work/root/usr/bin/python"
    install_packages --python-version 3.11 --python-platform aarch64-manylinux_2_28
}
python_aarch64() { PYTHONPATH=$work/wheel:$work/site "$work/root/usr/bin/python" "$@"; }

set_up_windows() {
    micromamba create -qy -p "$work/root" --platform win-64 -c conda-forge python=3.12
    # Wine 8 lacks WMI and CopyFile2, and Python does without them.
    rm "$work/root/DLLs/_wmi.pyd"
    echo "import _winapi; del _winapi.CopyFile2" >"$work/root/Lib/site-packages/wine.pth"
    install_packages --python-version 3.12 --python-platform windows
}
python_windows() {
    # Under Wine, Python needs pipes for its standard streams.
    : | PYTHONPATH="Z:$work/wheel;Z:$work/site" WINEPREFIX=$work/wine WINEDEBUG=-all \
        WINEPATH="Z:$work/root/Library/bin" WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b" \
        /usr/lib/wine/wine64 "$work/root/python.exe" "$@" 2>&1 | cat
}

set_up_lowest() {
    uv venv -q --python 3.11 "$work/root"
    uv pip compile -q --python 3.11 --resolution lowest-direct --extra cli --extra onnx --extra dask \
        -o "$work/lowest.txt" pyproject.toml
    install_packages --python "$work/root" -r "$work/lowest.txt"
}
python_lowest() { PYTHONPATH=$work/wheel:$work/site "$work/root/bin/python" "$@"; }

install_packages() {
    uv pip install -q --target "$work/site" --only-binary :all: "$@" \
        -r pyproject.toml "${test_packages[@]}"
}

if [ ! -e "$work/ready" ]; then
    "set_up_$platform"
    touch "$work/ready"
fi

if [ ! -e "$work/wheel" ] || [ -n "$(find src tools -name '*.py' -newer "$work/wheel")" ]; then
    rm -rf "$work"/{wheel,dist}
    "python_$platform" -c "
import sys; sys.path.append('tools')
import build_backend; build_backend.build_wheel('build/$platform/dist')"
    python3 -m zipfile -e "$work"/dist/*.whl "$work/wheel"
fi
# A build that fails to compile still gives a wheel, but one without this folder.
ls "$work/wheel/slopewood/_compiled"

[ $# -gt 0 ] || set -- "${tests[@]}"
[ "$platform" != windows ] || set -- -k "not polars" "$@" # polars does not load under Wine
"python_$platform" -m pytest -q -p no:cacheprovider "$@"
