# Builds the emulator in the current folder: build.sh LIBTORCH
set -eu
flags="-std=c++20 -shared -fPIC -Wall -Werror"
# As libtorch was built, since its classes differ without NDEBUG.
# shellcheck disable=SC2086
c++ $flags -O0 -DNDEBUG attention.cpp -o libattention.so -isystem "$1/include" -L"$1/lib" -ltorch_cpu -lc10 &
# shellcheck disable=SC2086
c++ $flags -O2 -march=native -fopenmp-simd driver.cpp cublas.cpp nvrtc.cpp -o libtroupe_emulator.so -ldl \
    -DFOLDER="\"$PWD\"" -DSEARCH_PATH="\"$PATH\""
wait $!
# The first name that cudarc tries for the driver.
c++ -shared -x c++ /dev/null -x none -o libcuda.so -Wl,-soname,libcuda.so,-rpath,"$PWD",--no-as-needed -L. -ltroupe_emulator
