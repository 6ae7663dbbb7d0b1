# shellcheck shell=bash
# Sourced: reads which release a libtorch is.

# Prints the version in the headers under a folder, or nothing. Older releases define it in the second header.
installed_version() {
    cat "$1/include/torch/headeronly/version.h" "$1/include/torch/csrc/api/include/torch/version.h" 2>/dev/null |
        awk '$1 == "#define" && $2 ~ /^TORCH_VERSION_(MAJOR|MINOR|PATCH)$/ && n++ < 3 { printf "%s%s", dot, $3; dot = "." }' || true
}

# Prints the release of CUDA that a PyTorch package was built for, or nothing.
cuda_version() {
    sed -n "s/^cuda\b.*= *'\(.*\)'/\1/p" "$1/version.py" 2>/dev/null || true
}

# Prints what an archive with this libtorch adds to its name.
build_suffix() {
    [ -e "$1/lib/libtorch_cuda.so" ] || return 0
    if [[ $(cuda_version "$1") == 12.* ]]; then echo -cuda12; else echo -cuda; fi
}
