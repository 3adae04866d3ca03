// The part of Metal's library that the kernels use, and that is the same on a CPU and in CUDA.
typedef unsigned uint;
typedef unsigned short ushort;

#ifndef __CUDACC__
struct uint3 {
    uint x, y, z;
};

template <class T> FUNCTION T min(T a, T b) {
    return a < b ? a : b;
}

template <class T> FUNCTION T max(T a, T b) {
    return a > b ? a : b;
}
#endif

struct alignas(16) Float4 {
    float parts[4];
    Float4() = default;
    METHOD explicit Float4(float x) : parts{x, x, x, x} {
    }
    METHOD float &operator[](int i) {
        return parts[i];
    }
    METHOD float operator[](int i) const {
        return parts[i];
    }
};
#define float4 Float4

enum class mem_flags { mem_threadgroup };
