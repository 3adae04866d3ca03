// Declarations only. C++ for OpenCL has address spaces as Metal does, and no doubles, so clang checks those.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define threadgroup __local

typedef unsigned uint;
typedef unsigned short ushort;
typedef unsigned long size_t;
typedef uint uint3 __attribute__((ext_vector_type(3)));
typedef float float4 __attribute__((ext_vector_type(4)));
enum class mem_flags { mem_threadgroup };

// As in Metal, a call that mixes types is ambiguous.
int min(int, int);
uint min(uint, uint);
float min(float, float);
int max(int, int);
uint max(uint, uint);
float max(float, float);
float fma(float, float, float);
half fma(half, half, half);
float sqrt(float);
float simd_sum(float);
float simd_max(float);
float simd_shuffle(float, ushort);
void simdgroup_barrier(mem_flags);
void threadgroup_barrier(mem_flags);
namespace fast {
float exp2(float);
}

uint scalar();
uint3 triple();
#define thread_index_in_threadgroup scalar()
#define thread_index_in_simdgroup scalar()
#define simdgroup_index_in_threadgroup scalar()
#define threadgroup_position_in_grid triple()
#define threadgroups_per_grid triple()
